"""MinIO on loopback."""

import os
import subprocess
import time
import urllib.request
import uuid

import pytest

from tests.conftest import ROOT
from tests.tracking.conftest import free_port


@pytest.fixture(scope="module")
def s3(tmp_path_factory):
    import boto3
    import s3fs

    s3fs.S3FileSystem.clear_instance_cache()  # one of an earlier server would be used again
    address = f"127.0.0.1:{free_port()}"
    keys = {"MINIO_ROOT_USER": "tester", "MINIO_ROOT_PASSWORD": "not-a-secret"}
    folder = tmp_path_factory.mktemp("minio")
    server = subprocess.Popen(
        [ROOT / ".peers-minio/bin/minio", "server", "--quiet", "--address", address, folder / "data"],
        env=keys | {"MINIO_UPDATE": "off", "MINIO_BROWSER": "off", "HOME": str(folder), "PATH": os.defpath},
        stdout=subprocess.DEVNULL,
    )
    with server, pytest.MonkeyPatch.context() as patch:
        patch.setenv("AWS_ENDPOINT_URL", f"http://{address}")
        patch.setenv("AWS_ACCESS_KEY_ID", keys["MINIO_ROOT_USER"])
        patch.setenv("AWS_SECRET_ACCESS_KEY", keys["MINIO_ROOT_PASSWORD"])
        patch.setenv("AWS_DEFAULT_REGION", "us-east-1")
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        try:
            wait_until(lambda: is_ready(address))
            yield boto3.client("s3")
        finally:
            server.kill()


def is_ready(address):
    try:
        return urllib.request.urlopen(f"http://{address}/minio/health/cluster").status == 200
    except OSError:
        return False


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


@pytest.fixture
def bucket(s3):
    s3.create_bucket(Bucket=(name := uuid.uuid4().hex))
    return name
