"""The config keys of a back end that runs in ONNX Runtime."""

from torchparity.backends.base import BaseBackend


def short_name(provider: str) -> str:
    """An execution provider's name as ``--provider`` takes it, and as a case's id holds it.

    Example:
        >>> short_name("WebGpuExecutionProvider")
        'webgpu'
    """
    return provider.strip().lower().removesuffix("executionprovider")


class SessionSettings(BaseBackend):
    session_options: dict[str, str | int | bool] = {}  # attributes of SessionOptions, or its config keys
    providers: list[str] = []
    provider_options: dict[str, dict[str, str | int]] = {}
    provider_libraries: dict[str, str] = {}  # the file of each plugin provider that has no Python package

    @property
    def adds_in_half_precision(self) -> bool:
        return "webgpu" in map(short_name, self.providers)

    @property
    def may_be_for_a_gpu(self) -> bool:
        """Nothing says where the graph is meant to run."""
        return False

    def on_provider(self, name: str) -> "SessionSettings":
        return self.model_copy(update={"providers": [name]})
