"""The config keys of a back end that runs in ONNX Runtime."""

from torchparity.backends.base import BaseBackend


class SessionSettings(BaseBackend):
    session_options: dict[str, str | int | bool] = {}  # attributes of SessionOptions, or its config keys
    providers: list[str] = []
    provider_options: dict[str, dict[str, str | int]] = {}
