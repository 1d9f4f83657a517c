import threading

import boto3
import pytest
from werkzeug.serving import make_server

from tests.distributed.aws import REGION, IamProxy


@pytest.fixture
def aws(monkeypatch, tmp_path):
    """An IamProxy with an empty `my-bucket`. The environment points every AWS client at this loopback server."""
    proxy = IamProxy()
    server = make_server("127.0.0.1", 0, proxy, threaded=True)
    threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
    proxy.env = {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{server.port}",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_ACCESS_KEY_ID": "admin",
        "AWS_SECRET_ACCESS_KEY": "secret",
        "AWS_DEFAULT_REGION": REGION,
        "AWS_CONFIG_FILE": f"{tmp_path}/absent",
        "AWS_SHARED_CREDENTIALS_FILE": f"{tmp_path}/absent",
    }
    monkeypatch.delenv("AWS_PROFILE", raising=False)
    for name, value in proxy.env.items():
        monkeypatch.setenv(name, value)
    proxy.session = boto3.Session("admin", "secret")
    bucket = proxy.session.resource("s3").Bucket("my-bucket")
    proxy.bucket = bucket.create(CreateBucketConfiguration={"LocationConstraint": REGION}) and bucket
    # Credentials with no bucket-level permission, and the minimum permissions under one prefix.
    object_actions = ["s3:GetObject", "s3:PutObject", "s3:DeleteObject"]
    arn, prefix_condition = "arn:aws:s3:::my-bucket", {"StringLike": {"s3:prefix": "team/me/*"}}
    proxy.policies["prefix"] = [
        {"Action": object_actions, "Resource": f"{arn}/team/me/*"},
        {"Action": "s3:ListBucket", "Resource": arn, "Condition": prefix_condition},
    ]
    yield proxy
    proxy.should_deny = lambda request: False
    bucket.objects.all().delete()
    bucket.delete()
    server.shutdown()
    server.server_close()
