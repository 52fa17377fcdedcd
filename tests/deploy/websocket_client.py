"""A minimal client of openpi's protocol. tests/slow/test_lerobot.py runs the real one."""

import msgpack
import numpy as np

TIMEOUT_SECONDS = 90  # only a failing test waits this long


class ServerError(Exception):
    pass


def encode_numpy(value):
    if isinstance(value, np.generic):
        return {b"__npgeneric__": True, b"data": value.item(), b"dtype": value.dtype.str}
    return make_array_map(value.tobytes(), value.dtype.str, value.shape)


def make_array_map(data, dtype, shape):
    return {b"__ndarray__": True, b"data": data, b"dtype": dtype, b"shape": shape}


class PolicyClient:
    def __init__(self, websocket):
        self.websocket = websocket
        self.metadata = msgpack.unpackb(self.websocket.recv(TIMEOUT_SECONDS))

    def send_payload(self, payload):
        self.websocket.send(payload)
        if isinstance(reply := self.websocket.recv(TIMEOUT_SECONDS), str):
            raise ServerError(reply)
        return msgpack.unpackb(reply)

    def infer_actions(self, request):
        actions = self.send_payload(msgpack.packb(request, default=encode_numpy))["actions"]
        return np.frombuffer(actions[b"data"], actions[b"dtype"]).reshape(actions[b"shape"])
