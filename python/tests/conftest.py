import shutil
import socket
import subprocess

import pytest
import torch


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("PyTorch sees no GPU")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def damage():
    """Flips a byte in every 512 of the later half of each large file's data in a folder."""

    def flip(folder):
        files = [path for path in folder.rglob("*") if path.is_file()]
        files = [path for path in files if path.stat().st_size > 8192]
        assert files
        for path in files:
            data = bytearray(path.read_bytes())
            used = len(data.rstrip(b"\0"))
            for offset in range(used // 2, used, 512):
                data[offset] ^= 0xFF
            path.write_bytes(data)

    return flip


@pytest.fixture
def redis(tmp_path):
    if shutil.which("redis-server") is None:
        pytest.skip("redis-server is not installed")
    with socket.create_server(("127.0.0.1", 0)) as spare:
        port = spare.getsockname()[1]
    command = ["redis-server", "--bind", "127.0.0.1", "--port", str(port), "--save", ""]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, text=True) as server:
        assert any("Ready to accept" in line for line in server.stdout)
        yield f"redis://127.0.0.1:{port}"
        server.terminate()
