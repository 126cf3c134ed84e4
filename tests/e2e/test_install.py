"""The wheel, a git URL, the tarball and the C++ package, as a user installs them."""

import json
import os
import re
import shutil
import ssl
import subprocess
import sys
import urllib.request
from pathlib import Path

import huggingface_hub
import pytest
import tomllib
from conftest import ROOT
from downloads import REAL_MODEL
from launcher import Launcher

QUESTION = "What is the capital of France?"
GLIBC = re.compile(r"(ld-|lib(c|dl|m|pthread|resolv|rt|nss_\w+)[.-])")
DRIVER = re.compile(r"lib(cuda|nvidia)")


def run(*words, status=0, **options):
    result = subprocess.run(words, capture_output=True, text=True, **options)
    assert result.returncode == status, result.stdout + result.stderr
    return result.stdout if status == 0 else result.stderr


@pytest.fixture(scope="module")
def core(plait):
    """The prefix of the compiler. Every test needs it, and so a build that can be packaged."""
    if plait.binary != (ROOT / "build/plait").resolve():
        pytest.skip("packages are made from build/, and --plait names another binary")
    if "PLAIT_CUDA:BOOL=ON" not in (ROOT / "build/CMakeCache.txt").read_text():
        pytest.skip("packages carry CUDA, and build/ has none: use ./run --cuda test")
    return Path(run(ROOT / "scripts/prefix.sh", "core").strip())


@pytest.fixture(scope="module")
def build_back_end(core, tmp_path_factory):
    pins = tomllib.loads((ROOT / "pyproject.toml").read_text())["build-system"]["requires"]
    command = [sys.executable, "-m", "pip", "download", "--no-deps", pins[0]]
    if subprocess.run(command, cwd=tmp_path_factory.mktemp("pip"), capture_output=True).returncode:
        pytest.skip(f"{pins[0]} cannot be downloaded")


def package(kind, folder):
    return Path(run(ROOT / "run", "package", "--out", folder, kind).strip())


def pip_install(requirement, environment):
    run(sys.executable, "-m", "venv", "--without-pip", environment)
    run(sys.executable, "-m", "pip", "--python", environment / "bin/python", "install", requirement)
    return environment


@pytest.fixture(scope="module")
def wheel(build_back_end, tmp_path_factory):
    return package("wheel", tmp_path_factory.mktemp("dist"))


@pytest.fixture(scope="module")
def from_wheel(wheel, tmp_path_factory):
    return pip_install(wheel, tmp_path_factory.mktemp("wheel"))


@pytest.fixture(scope="module")
def from_git(build_back_end, tmp_path_factory):
    """The working tree is committed afresh, so that the compiler's cache has all of it."""
    repository = tmp_path_factory.mktemp("repository")
    git = ["git", "--git-dir", repository, "--work-tree", ROOT]
    run("git", "init", "--bare", repository)
    run(*git, "add", "--all", cwd=ROOT)
    identity = ["-c", "user.name=Test", "-c", "user.email=test@example.invalid"]
    run(*git, *identity, "commit", "--no-gpg-sign", "--no-verify", "--message", "All", cwd=ROOT)
    return pip_install(f"git+file://{repository}", tmp_path_factory.mktemp("git"))


@pytest.fixture(scope="module")
def from_tarball(core, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tarball")
    run("tar", "-xzf", package("tarball", folder), "-C", folder)
    (unpacked,) = folder.glob("plait-*-linux-x86_64")
    return unpacked.rename(folder / "moved é")


@pytest.fixture(params=["from_wheel", "from_git", "from_tarball"])
def installed(request):
    return request.getfixturevalue(request.param)


def answer(server):
    body = {"messages": [{"role": "user", "content": QUESTION}], "temperature": 0, "logprobs": True}
    return server.post("/v1/chat/completions", body)["choices"][0]


@pytest.fixture(scope="module")
def expected(core, plait, real_model):
    with Launcher(plait.binary, "auto").serve(real_model) as server:
        choice = answer(server)
    assert "Paris" in choice["message"]["content"]
    return choice


def loaded_libraries(server, folder):
    """The names of those from `folder`. There may be no others but glibc's and the driver's."""
    maps = Path(f"/proc/{server.process.pid}/maps").read_text()
    libraries = set(map(Path, re.findall(r" (/.*\.so[.\d]*)$", maps, re.M)))
    bundled = {path for path in libraries if path.parent == folder / "libexec/plait"}
    others = [
        p for p in libraries - bundled if not GLIBC.match(p.name) and not DRIVER.match(p.name)
    ]
    assert not others
    return {path.name for path in bundled}


def test_it_serves_the_real_model_by_itself(installed, real_model, expected, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with Launcher(installed / "bin/plait", "auto").serve(real_model) as server:
        assert answer(server) == expected
        assert Path(f"/proc/{server.process.pid}/exe").resolve() == installed / "bin/plait"
        assert "libstdc++.so.6" in loaded_libraries(server, installed)


def test_it_has_the_kernels_of_the_build(installed, core, plait, tmp_path):
    def kernels(program):
        objcopy = core / "bin/x86_64-conda-linux-gnu-objcopy"
        run(objcopy, "-O", "binary", "--only-section=.nv_fatbin", program, tmp_path / "kernels")
        return (tmp_path / "kernels").stat().st_size

    assert kernels(installed / "bin/plait") == pytest.approx(kernels(plait.binary), rel=0.01)
    assert kernels(plait.binary) > 1e6


def test_nothing_in_it_names_the_builders_cache(installed, core):
    cache = bytes(core.parent.parent)
    files = [
        installed / "bin/plait",
        *installed.glob("lib*/plait/*"),
        *installed.glob("lib/cmake/*/*"),
    ]
    assert [file for file in files if cache in file.read_bytes()] == []


def test_it_downloads_with_the_systems_certificates(from_wheel, tmp_path, monkeypatch):
    url = huggingface_hub.hf_hub_url(REAL_MODEL, "config.json")
    try:
        roots = ssl.create_default_context(cafile="/etc/ssl/certs/ca-certificates.crt")
        urllib.request.urlopen(url, context=roots, timeout=60).close()
    except OSError as error:
        pytest.skip(f"{REAL_MODEL} cannot be downloaded with the system's certificates: {error}")
    for name in list(os.environ):
        if re.search("SSL_CERT|CA_BUNDLE|^HF_.*(CACHE|OFFLINE)", name):
            monkeypatch.delenv(name)
    monkeypatch.setenv("HF_HOME", str(tmp_path))
    launcher = Launcher(from_wheel / "bin/plait", "cpu")
    with launcher.serve(REAL_MODEL, "--load-format", "dummy") as server:
        assert {"libcurl.so.4", "libssl.so.3"} <= loaded_libraries(server, from_wheel)
    assert list(tmp_path.glob("hub/*/snapshots/*/tokenizer.json"))


def test_the_wheel_is_small_and_has_the_programs_version(wheel, from_wheel):
    assert wheel.stat().st_size < 100e6
    version = wheel.name.split("-")[1]
    assert run(from_wheel / "bin/plait", "--version", env={}) == f"plait {version}\n"


def test_the_wheel_installs_into_a_plain_folder(wheel, tmp_path):
    run(sys.executable, "-m", "pip", "install", "--target", tmp_path, wheel)
    assert run(tmp_path / "bin/plait", "--version").startswith("plait ")


def test_the_wheel_runs_on_the_glibc_that_its_tag_names(wheel, from_wheel, core, tiny_model):
    major, minor = re.search(r"-manylinux_(\d+)_(\d+)_x86_64.whl", wheel.name).groups()
    glibc = core / "x86_64-conda-linux-gnu/sysroot/lib64"
    loader = [glibc / f"ld-{major}.{minor}.so", "--inhibit-cache", "--library-path", glibc]
    env = {"LD_BIND_NOW": "1", "LD_PRELOAD": str(from_wheel / "libexec/plait/libcurl.so.4")}
    chat = ["chat", tiny_model, "--load-format", "dummy", "--device", "cpu", "--max-tokens", "4"]
    program = from_wheel / "bin/plait"
    assert run(*loader, program, *chat, "--temperature", "0", input="Hi\n", env=env) == run(
        program, *chat, "--temperature", "0", input="Hi\n"
    )


def test_what_is_bundled_or_compiled_in_has_its_licence(from_wheel):
    documents = from_wheel / "share/doc/plait"
    assert (documents / "LICENSE").read_text() == (ROOT / "LICENSE").read_text()
    index = (documents / "third-party/INDEX.txt").read_text()
    for name, words in {
        "openssl": "Apache License",  # A bundled library.
        "icu": "UNICODE LICENSE",  # One that only a library that is opened later needs.
        "libstdcxx": "GCC RUNTIME LIBRARY EXCEPTION",
        "cuda-cudart-static_linux-64": "NVIDIA",  # A static library.
        "libboost-headers": "Boost Software License",  # Headers alone.
        "xgrammar": "Apache License",  # A source package.
        "picojson": "Kazuho Oku",  # Vendored by that, with its licence in a comment.
    }.items():
        assert re.search(rf"^{name} ", index, re.M)
        texts = [file.read_text() for file in (documents / "third-party" / name).iterdir()]
        assert any(words in text for text in texts), name


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("no licence", "libhwy has no licence text"),
        ("no package", "libhwy.so.1 goes into Plait, but is of no pinned package"),
        ("cleaned cache", "and it will be installed again"),
        ("no library", "libhwy.so.1 is needed"),
    ],
)
def test_a_library_without_a_notice_fails_the_packaging(core, tmp_path, fault, message):
    """In a prefix that is the real one, but for one library."""
    prefix, unpacked, library = tmp_path / "core", tmp_path / "unpacked", "lib/libhwy.so.1"
    for name in ("lib", "conda-meta"):
        (prefix / name).mkdir(parents=True)
    for path in [core / "bin", core / "share", *core.glob("lib/*"), *core.glob("conda-meta/*")]:
        if "libhwy" not in path.name:
            (prefix / path.relative_to(core)).symlink_to(path)
    if fault != "no library":
        shutil.copy(core / library, prefix / library)
    if fault != "no package":
        record = {"name": "libhwy", "version": "1", "build": "0", "files": [library]}
        record["extracted_package_dir"] = str(unpacked)
        (prefix / "conda-meta/libhwy.json").write_text(json.dumps(record))
    if fault != "cleaned cache":
        (unpacked / "info").mkdir(parents=True)

    command = [sys.executable, "-B", ROOT / "packaging/install.py", "program", "--core", prefix]
    command += ["--build", ROOT / "build", "--sources", core.parent.parent / "source"]
    assert message in run(*command, "--prefix", tmp_path / "out", status=1)
    assert not (tmp_path / "out").exists()


def test_the_example_builds_against_the_moved_package(
    from_tarball, core, real_model, expected, tmp_path
):
    cmake, compiler = core / "bin/cmake", core / "bin/x86_64-conda-linux-gnu-g++"
    source = shutil.copytree(ROOT / "examples", tmp_path / "source")
    # Every installed header is compiled too, so that none needs one that is not installed.
    include = from_tarball / "include/plait"
    headers = [f'#include "{path.relative_to(include)}"\n' for path in include.rglob("*.h")]
    (source / "ask.cc").write_text((source / "ask.cc").read_text() + "".join(headers))

    settings = [f"-DCMAKE_PREFIX_PATH={from_tarball}", f"-DCMAKE_CXX_COMPILER={compiler}"]
    settings += ["-GNinja", f"-DCMAKE_MAKE_PROGRAM={core}/bin/ninja"]
    run(cmake, "-S", source, "-B", tmp_path / "build", *settings)
    run(cmake, "--build", tmp_path / "build")

    program = tmp_path / "build/ask"
    assert str(core) not in run(core / "bin/ninja", "-C", program.parent, "-t", "inputs", "ask")
    assert f"{from_tarball}/libexec/plait/libhwy" in run("ldd", program)
    assert run(program, real_model, QUESTION) == expected["message"]["content"] + "\n"
    assert "nowhere" in run(program, tmp_path / "nowhere", QUESTION, status=1)
