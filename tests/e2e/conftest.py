"""Options and fixtures of the end-to-end tests."""

import contextlib
import functools
from pathlib import Path

import pytest
import scripted
import tiny
import torch
import tracing
from deepseek import checkpoints
from deepseek.shapes import SHAPES
from downloads import REAL_MODEL, download_real_model
from launcher import Launcher
from speculating import write_pair

ROOT = Path(__file__).resolve().parents[2]


def pytest_addoption(parser):
    parser.addoption("--plait", default=str(ROOT / "build/plait"), help="the binary under test")
    parser.addoption("--device", default="cpu", help="its --device: cpu, cuda, xpu or reference")


@pytest.fixture(scope="session")
def plait(request):
    """The Launcher: `with plait.serve(folder, *flags) as server`."""
    binary = Path(request.config.getoption("--plait"))
    assert binary.is_file(), f"{binary} does not exist: build it, or name another with --plait"
    return Launcher(binary, request.config.getoption("--device"))


@pytest.fixture(scope="session")
def real_model():
    """A trained model's folder."""
    try:
        return download_real_model()
    except Exception as error:  # Its errors have no common base.
        pytest.skip(f"{REAL_MODEL} cannot be downloaded: {error}")


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """A folder with a tokenizer and a chat template, to be served with tiny.FLAGS."""
    return tiny.write_folder(tmp_path_factory.mktemp("tiny"), tiny.train_tokenizer())


@pytest.fixture(scope="session")
def deepseek_model(tmp_path_factory):
    """`deepseek_model(name)` is a folder with a random checkpoint of that shape."""
    return functools.cache(
        lambda name: checkpoints.write(SHAPES[name], tmp_path_factory.mktemp("deepseek"))
    )


@pytest.fixture(scope="session")
def hybrid(tmp_path_factory):
    """A folder with a checkpoint of tracing.HYBRID, and a tokenizer."""
    return write_pair(tracing.HYBRID, tmp_path_factory.mktemp("hybrid"))[0]


@pytest.fixture(scope="module")
def server(plait, tiny_model):
    with plait.serve(tiny_model, *tiny.FLAGS, "--served-model-name", "tiny", "alias") as running:
        yield running


@pytest.fixture
def says(plait, tmp_path_factory):
    """`says(pieces, *flags)` starts a server whose model always gives that answer."""
    with contextlib.ExitStack() as stack:

        def start(pieces, *flags, **options):
            folder = scripted.write(tmp_path_factory.mktemp("scripted"), pieces, **options)
            return stack.enter_context(plait.serve(folder, *flags))

        yield start


@pytest.fixture
def one_thread():
    """For PyTorch on small models, where more only wait for each other."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)
