"""A gRPC client for kdtree.v1.Inference, made from the build's descriptor set.

It needs only grpcio and protobuf, so it also runs where there is no protoc.
"""

from collections.abc import Iterable
from typing import Any

import grpc
from google.protobuf import descriptor_pb2, message_factory
from paths import DESCRIPTOR_SET

_FILES = descriptor_pb2.FileDescriptorSet.FromString(DESCRIPTOR_SET.read_bytes()).file
_MESSAGES = message_factory.GetMessages(list(_FILES))

SERVICE = "kdtree.v1.Inference"
STOP, LENGTH, TOOL_CALLS = 1, 2, 3  # FinishReason.

# A call that takes this long has hung.
_PATIENCE_SECONDS = 300


def message(name: str, **fields: Any) -> Any:
    return _MESSAGES[f"kdtree.v1.{name}"](**fields)


def request(prompt: str | Iterable[int] | None, **fields: Any) -> Any:
    """A GenerateRequest for text or token ids. It is greedy unless `sampling` is given."""
    if isinstance(prompt, str):
        fields["prompt"] = prompt
    elif prompt is not None:
        fields["prompt_ids"] = {"ids": list(prompt)}
    return message("GenerateRequest", **{"sampling": {"temperature": 0}, **fields})


def join(deltas: Iterable[Any]) -> Any:
    """The answer that a stream's deltas add up to."""
    whole = message("GenerateResponse")
    for delta in deltas:
        text = whole.text + delta.text
        whole.MergeFrom(delta)
        whole.text = text
    return whole


class Client:
    def __init__(
        self, address: str, api_key: str | None = None, tls: Any = None, headers: Iterable[Any] = ()
    ) -> None:
        self._metadata = [("authorization", f"Bearer {api_key}")] if api_key else []
        self._metadata += headers
        options = [("grpc.enable_http_proxy", 0)]
        self.channel = (
            grpc.secure_channel(address, tls, options)
            if tls
            else grpc.insecure_channel(address, options)
        )
        self._methods = {}
        for method in _FILES[-1].service[0].method:
            bind = (
                self.channel.unary_stream if method.server_streaming else self.channel.unary_unary
            )
            self._methods[method.name] = bind(
                f"/{SERVICE}/{method.name}",
                request_serializer=lambda sent: sent.SerializeToString(),
                response_deserializer=_MESSAGES[method.output_type.lstrip(".")].FromString,
            )

    def start(self, request: Any, timeout: float = _PATIENCE_SECONDS) -> Any:
        """Calls Generate, and returns the future of its answer."""
        return self._methods["Generate"].future(request, timeout=timeout, metadata=self._metadata)

    def generate(self, request: Any) -> Any:
        return self.start(request).result()

    def generate_together(self, requests: Iterable[Any]) -> list[Any]:
        futures = [self.start(request) for request in requests]
        return [future.result() for future in futures]

    def stream(self, request: Any) -> Any:
        return self._methods["Stream"](request, timeout=_PATIENCE_SECONDS, metadata=self._metadata)

    def tokenize(self, prompt: str) -> list[int]:
        return list(self._call("Tokenize", prompt=prompt).token_ids)

    def detokenize(self, token_ids: Iterable[int]) -> str:
        return str(self._call("Detokenize", token_ids=list(token_ids)).text)

    def render(self, chat: Any) -> str:
        return self.detokenize(self._call("Tokenize", chat=chat).token_ids)

    def info(self) -> Any:
        return self._call("GetModelInfo")

    def _call(self, method: str, **fields: Any) -> Any:
        sent = message(f"{method}Request", **fields)
        return self._methods[method](sent, timeout=_PATIENCE_SECONDS, metadata=self._metadata)
