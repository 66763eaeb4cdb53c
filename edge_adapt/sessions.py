"""ONNX Runtime sessions, and the choice of execution provider."""

import os
from pathlib import Path
from typing import Any, TypeAlias

from edge_adapt import heap
from edge_adapt.errors import EdgeAdaptError

try:
    import onnxruntime
except ModuleNotFoundError as missing:
    raise EdgeAdaptError(
        "onnxruntime is not installed: on a Jetson or in Termux, install the vendor's build (docs/devices.md)"
    ) from missing

Session: TypeAlias = onnxruntime.InferenceSession
ProviderList: TypeAlias = list[tuple[str, dict[str, Any]]]

PROVIDERS = {
    "tensorrt": "TensorrtExecutionProvider",
    "cuda": "CUDAExecutionProvider",
    "xnnpack": "XnnpackExecutionProvider",
    "nnapi": "NnapiExecutionProvider",
    "coreml": "CoreMLExecutionProvider",
    "cpu": "CPUExecutionProvider",
}
GPU_PROVIDERS = ("tensorrt", "cuda")


def available_providers() -> list[str]:
    installed = onnxruntime.get_available_providers()
    return [name for name, full in PROVIDERS.items() if full in installed]


def choose_provider(asked: str, precision: str) -> str:
    """Resolve `auto` to an NVIDIA GPU for a float stem where there is one, and otherwise to the CPU."""
    available = available_providers()
    if asked == "auto":
        return next((name for name in GPU_PROVIDERS if name in available and precision != "int8"), "cpu")
    if asked not in available:
        raise EdgeAdaptError(f"the {asked} provider is not in this ONNX Runtime, which has: {', '.join(available)}")
    return asked


def provider_list(provider: str, bundle_id: str, size: int, batch: int, threads: int) -> ProviderList:
    """The `providers` argument of a stem's session: the choice, then what takes the nodes that it cannot."""
    options: dict[str, Any] = {}
    if provider == "tensorrt":
        cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "edge-adapt" / f"{bundle_id}-{batch}"
        cache.mkdir(parents=True, exist_ok=True)
        options = {
            "trt_fp16_enable": True,
            "trt_engine_cache_enable": True,
            "trt_engine_cache_path": str(cache),
            "trt_profile_min_shapes": f"pixels:1x{size}x{size}x3",
            "trt_profile_opt_shapes": f"pixels:1x{size}x{size}x3",
            "trt_profile_max_shapes": f"pixels:{batch}x{size}x{size}x3",
        }
    elif provider == "xnnpack":
        options = {"intra_op_num_threads": threads}
    fallbacks = {"tensorrt": ["cuda", "cpu"], "cpu": []}.get(provider, ["cpu"])
    return [(PROVIDERS[provider], options), *((PROVIDERS[name], {}) for name in fallbacks)]


def open_session(graph: bytes, threads: int = 1, providers: ProviderList | None = None, arena: bool = False) -> Session:
    providers = providers or [(PROVIDERS["cpu"], {})]
    wanted = providers[0][0]
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    # XNNPACK brings a thread pool of its own.
    options.intra_op_num_threads = 1 if wanted == PROVIDERS["xnnpack"] else threads
    # Threads that spin between runs starve the decoder and the head.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    # An arena never shrinks, so only a session that runs on every frame earns one.
    options.enable_cpu_mem_arena = arena
    options.add_session_config_entry("session.use_device_allocator_for_initializers", "1")
    options.enable_mem_pattern = False
    # In the graph's own order, the probe frees each activation before it makes the next.
    options.execution_order = onnxruntime.ExecutionOrder.PRIORITY_BASED
    options.enable_mem_reuse = False
    heap.release()  # Loading holds the weights three times over, which sets the process's peak.
    try:
        session = Session(graph, options, providers=providers)
    except Exception as error:  # ONNX Runtime's errors share no narrower base.
        raise EdgeAdaptError(f"ONNX Runtime {onnxruntime.__version__} cannot load the graph: {error}") from error
    # A provider whose libraries fail to load only warns, and the session runs on the CPU.
    if wanted not in session.get_providers():
        raise EdgeAdaptError(f"{wanted} failed to start: mend its install, or choose the cpu provider")
    # The session keeps the graph's bytes only to start again on another provider.
    session.disable_fallback()
    session._model_bytes = None
    del graph
    heap.release()
    return session
