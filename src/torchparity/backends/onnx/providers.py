"""ONNX Runtime's execution providers: their names, those that come as plugins, and what each really runs."""

import functools
import importlib
import importlib.util
import os
import re
from collections import Counter
from typing import Any

import onnxruntime as ort
import torch

from torchparity.backends.onnx.options import SessionSettings, short_name
from torchparity.common.errors import UsageError, describe, unknown

CPU = "CPUExecutionProvider"
_OF_DEVICES = {"cpu": CPU, "cuda": "CUDAExecutionProvider", "xpu": "OpenVINOExecutionProvider"}
_EXTRAS = {"webgpu"}  # the plugins for which torchparity has an extra
_WITHOUT_DEVICE = {
    "webgpu": "On Linux it needs libvulkan.so.1 and a Vulkan driver. Without a GPU, install Mesa's lavapipe, name it "
    "in VK_ICD_FILENAMES, and set ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER=1, as `nox -s webgpu` does",
}
_NEED_A_GPU = {"webgpu"}
_READ_GPU_MEMORY = {"cuda", "tensorrt", "nvtensorrtrtx", "migraphx"}
_SOFTWARE_DRIVERS = re.compile("lvp_icd|lavapipe|swiftshader")


def chosen(backend: SessionSettings, device: torch.device) -> list[tuple[str, dict[str, Any]]]:
    """The providers and their options. ONNX Runtime would only warn about one that it lacks, and use the CPU."""
    if not backend.providers and device.type not in _OF_DEVICES:
        raise UsageError(f"no execution provider is known for device {device.type}; name one with --provider")
    defaults: dict[str, dict[str, Any]] = {
        "cuda": {"device_id": device.index or 0, "use_tf32": 0},
        "openvino": {"device_type": f"GPU.{device.index or 0}", "precision": "FP32"} if device.type == "xpu" else {},
    }
    options = {short_name(name): each for name, each in backend.provider_options.items()}
    libraries = {short_name(name): file for name, file in backend.provider_libraries.items()}
    found = []
    for name in backend.providers or [_OF_DEVICES[device.type]]:
        short = short_name(name)
        found.append((_available(name, libraries.get(short)), defaults.get(short, {}) | options.get(short, {})))
    return found


def _find(short: str, names: list[str]) -> str | None:
    return next((name for name in names if short_name(name) == short), None)


@functools.cache
def _available(name: str, library: str | None) -> str:
    """The provider's full name, once its plugin is registered."""
    short = short_name(name)
    built_in = None if library else _find(short, ort.get_available_providers())
    if built_in:
        return built_in
    library = library or _packaged_library(short)
    if library:
        return _register(short, library)
    known = _find(short, ort.get_all_providers())
    if known is None:
        is_full = "provid" in name.lower()
        raise unknown("execution provider", name, [n if is_full else short_name(n) for n in ort.get_all_providers()])
    there = ", ".join(ort.get_available_providers())
    extra = f". It comes with the extra `{short}`, as in pip install '.[{short}]' in torchparity's checkout"
    raise UsageError(f"this ONNX Runtime has no {known}, only {there}{extra if short in _EXTRAS else ''}")


def _package_of(short: str) -> str | None:
    """A plugin's package is named after it, and says where its library is."""
    names = (f"onnxruntime_ep_{short}", f"onnxruntime_{short}")
    installed = (name for name in names if name.isidentifier() and importlib.util.find_spec(name))
    return next((name for name in installed if hasattr(importlib.import_module(name), "get_library_path")), None)


def _packaged_library(short: str) -> str | None:
    package = _package_of(short)
    return str(importlib.import_module(package).get_library_path()) if package else None


@functools.cache
def _register(short: str, library: str) -> str:
    before = {each.ep_name for each in ort.get_ep_devices()}
    try:
        ort.register_execution_provider_library(f"torchparity {short}", library)
    except Exception as error:
        raise UsageError(f"ONNX Runtime cannot load the provider {short}: {describe(error, 300)}") from None
    names = [each.ep_name for each in ort.get_ep_devices()]
    found = _find(short, names) or next((name for name in names if name not in before), None)
    if found is None:
        raise UsageError(f"the provider {short} finds no device. {_WITHOUT_DEVICE.get(short, '')}".strip())
    return found


def registration_source(names: list[str]) -> list[str]:
    """The lines of a reproducer that register the plugins among these providers."""
    libraries = {each.ep_name: each.ep_metadata.get("library_path") for each in ort.get_ep_devices()}
    lines = []
    for name in (name for name in names if libraries.get(name)):
        package = _package_of(short_name(name))
        is_packaged = package and _packaged_library(short_name(name)) == libraries[name]
        library = f'__import__("{package}").get_library_path()' if is_packaged else repr(libraries[name])
        lines.append(f"onnxruntime.register_execution_provider_library({name!r}, {library})")
    return lines


def reads_gpu_memory(name: str) -> bool:
    """Whether a provider takes torch's CUDA tensors where they are. Any other gets copies on the CPU."""
    return short_name(name) in _READ_GPU_MEMORY


def is_on_software_driver(name: str) -> bool:
    """Whether a provider for GPUs runs on the CPU."""
    if short_name(name) not in _NEED_A_GPU:
        return False
    drivers = os.environ.get("VK_DRIVER_FILES") or os.environ.get("VK_ICD_FILENAMES", "")
    if all(map(_SOFTWARE_DRIVERS.search, drivers.split(os.pathsep))):
        return True
    kinds = {each.device.type for each in ort.get_ep_devices() if each.ep_name == name}
    return kinds == {ort.OrtHardwareDeviceType.CPU}


def left_to_others(session: ort.InferenceSession, provider: str) -> list[str]:
    """Without a word, ONNX Runtime gives the CPU whatever a provider does not take, be it the whole graph."""
    if not hasattr(session, "get_provider_graph_assignment_info"):  # an old release, under `bisect`
        return [f"this ONNX Runtime cannot tell which nodes {provider} ran"]
    kinds: dict[str, Counter[str]] = {}
    for part in session.get_provider_graph_assignment_info():
        kinds.setdefault(part.ep_name, Counter()).update(node.op_type for node in part.get_nodes())
    if kinds and provider not in kinds:
        raise RuntimeError(f"{provider} takes no node of the graph, so only {' and '.join(kinds)} would run")
    return [
        f"{nodes.total()} node(s) ran on {name}, not on {provider}: {', '.join(dict(nodes.most_common(8)))}"
        for name, nodes in kinds.items()
        if name != provider
    ]
