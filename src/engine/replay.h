// Running a trace's steps again, one at a time, in place of an engine.
#pragma once

#include "engine/options.h"
#include "trace/recorder.h"
#include "trace/replay/script.h"

namespace plait {

class Ranks;

// The back end has a trace::Forcer. The script decides the options that size a step and the cache.
// Otherwise this is like Engine's constructor, and throws as that does.
void replay(trace::Script& script, Backend& backend, const Model& model, EngineOptions options,
            Ranks* ranks, trace::Recorder& recorder);

}  // namespace plait
