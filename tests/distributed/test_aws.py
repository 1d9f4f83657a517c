"""The AWS cluster file, its roles and S3, against moto."""

import signal
import threading

import pytest
import yaml
from botocore.exceptions import ClientError
from ray.autoscaler._private.aws.node_provider import AWSNodeProvider
from ray.autoscaler._private.commands import _bootstrap_config

from tests.distributed.aws import REGION, is_allowed_by, to_list
from tests.support import ROOT
from tmlc_dist import TMLCClassifier
from tmlc_dist.cli import main
from tmlc_dist.config import read_settings
from tmlc_dist.data import open_source
from tmlc_dist.errors import OutputError, StorageError
from tmlc_dist.support import storage


def get_policy_statements(iam, profile):
    (role,) = iam.InstanceProfile(profile).roles
    documents = [policy.policy_document for policy in role.policies.all()]
    documents += [policy.default_version.document for policy in role.attached_policies.all()]
    # Moto returns some documents as strings.
    documents = [yaml.safe_load(document) if isinstance(document, str) else document for document in documents]
    return [statement for document in documents for statement in document["Statement"]]


def train_and_predict(data, directory):
    assert main(["train", "--data", data, "--out", f"{directory}/run", "--checkpoint-every", "0"]) == 0
    assert main(["predict", f"{directory}/run", "--data", data, "--out", f"{directory}/p.csv"]) == 0


def assert_upload_fails(aws, location):
    aws.should_deny = lambda request: request.args.get("partNumber") == "2"
    with pytest.raises(OutputError, match="Cannot write"):
        storage.write_bytes(location, bytes(25 * 2**20))
    aws.should_deny = lambda request: False


@pytest.mark.filterwarnings("ignore:Could not find AMI")  # moto does not look images up in SSM
def test_the_cluster_file_boots_with_least_privilege_roles(aws, parquet, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))  # where Ray saves the new SSH key
    aws.session.client("cloudformation").create_stack(
        StackName="tmlc",
        TemplateBody=(ROOT / "cluster/roles.yaml").read_text(),
        Parameters=[{"ParameterKey": "Bucket", "ParameterValue": "my-bucket"}],
        Capabilities=["CAPABILITY_NAMED_IAM"],
    )
    config = _bootstrap_config(yaml.safe_load((ROOT / "cluster/config.yaml").read_text()), no_config_cache=True)
    node_configs = {name: node_type["node_config"] for name, node_type in config["available_node_types"].items()}
    for name, node_type in node_configs.items():
        aws.policies[name] = get_policy_statements(aws.session.resource("iam"), node_type["IamInstanceProfile"]["Name"])
        assert "nvidia-driver" in node_type["ImageId"] and "/latest/" in node_type["ImageId"]  # not Ray's default image

    def create_provider(key, cluster=config["cluster_name"]):
        keys = {"aws_access_key_id": key, "aws_secret_access_key": "secret"}
        return AWSNodeProvider(config["provider"] | {"aws_credentials": keys}, cluster)

    # The user's machine launches the head, and the head's autoscaler launches, tags and terminates the workers.
    create_provider("admin").create_node(node_configs["head"], {"ray-node-type": "head"}, 1)
    head = create_provider("head")
    for name in ("cpu", "gpu"):
        head.create_node(node_configs[name], {"ray-node-type": "worker"}, 1)
    workers = head.non_terminated_nodes({"ray-node-type": "worker"})
    assert len(workers) == 2 and head.internal_ip(workers[0])
    head.set_node_tags(workers[0], {"ray-node-status": "up-to-date"})
    head.terminate_nodes(workers)
    assert len(head.non_terminated_nodes({})) == 1

    (output,) = (option.split("=")[1] for option in config["docker"]["run_options"] if "TMLC_OUTPUT_DIR" in option)
    aws.bucket.upload_file(parquet, "rows/part.parquet")
    for key in ("head", "cpu"):
        monkeypatch.setenv("AWS_ACCESS_KEY_ID", key)
        train_and_predict("s3://my-bucket/rows", f"{output}/{key}")
        assert_upload_fails(aws, f"{output}/large")
    assert aws.denied == [] and aws.policies["gpu"] == aws.policies["cpu"]

    for key in ("head", "cpu"):
        used = [permission for caller, *permission in aws.allowed if caller == key]
        for statement in aws.policies[key]:
            for action in to_list(statement["Action"]):
                assert any(is_allowed_by(statement | {"Action": action}, *permission) for permission in used), (
                    f"{key} never uses {action}"
                )
    with pytest.raises(OutputError):
        storage.write_bytes("s3://my-bucket/rows/part.parquet", b"")
    foreign_nodes = create_provider("admin", "other").create_node(node_configs["cpu"], {}, 1)
    with pytest.raises(ClientError):
        head.terminate_nodes(list(foreign_nodes))


def test_prefix_scoped_credentials_suffice_and_no_object_is_copied(aws, parquet, monkeypatch):
    aws.bucket.upload_file(parquet, "team/me/rows/part.parquet")
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "prefix")
    with pytest.raises(OSError):
        storage.has_entry("s3://my-bucket")
    aws.denied.clear()
    train_and_predict("s3://my-bucket/team/me/rows", "s3://my-bucket/team/me")
    assert storage.read_bytes("s3://my-bucket/team/me/p.csv").count(b"\n") == 102
    assert (aws.denied, aws.copy_count) == ([], 0)
    assert not [item.key for item in aws.bucket.objects.all() if "/." in item.key or "checkpoint" in item.key]


def test_an_object_is_replaced_atomically(aws, monkeypatch):
    location, large_content = "s3://my-bucket/file", bytes(range(256)) * 100_000
    storage.write_bytes(location, b"old")
    with pytest.raises(ZeroDivisionError), storage.open_atomic_writer(location) as stream:
        stream.write(large_content)
        raise ZeroDivisionError
    assert_upload_fails(aws, location)
    assert storage.read_bytes(location) == b"old"

    def interrupt_upload(request):
        if request.args.get("partNumber") == "1":
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    aws.should_deny = interrupt_upload
    monkeypatch.setattr(storage, "UPLOAD_BYTES", 2**20)
    previous_handler = signal.signal(
        signal.SIGINT, signal.default_int_handler
    )  # a background job starts with it ignored
    with pytest.raises(KeyboardInterrupt):
        storage.write_bytes(location, large_content)
    signal.signal(signal.SIGINT, previous_handler)
    assert storage.read_bytes(location) == large_content and aws.copy_count == 0


@pytest.mark.parametrize("name", ["run#2", "50%", "a%20b", "a b+c", "café", "why?", "what?x=1"])
@pytest.mark.parametrize("options", ["", f"?region={REGION}"])
def test_object_keys_are_literal(aws, name, options):
    directory = f"s3://my-bucket/{name}{options}"
    storage.write_bytes(f"{directory}/model.json", b"content")
    assert [item.key for item in aws.bucket.objects.all()] == [f"{name}/model.json"]
    assert storage.list_names(directory) == ["model.json"]
    assert storage.read_bytes(f"{directory}/model.json") == b"content"


@pytest.mark.parametrize("method", ["HEAD", "GET"])
def test_a_denied_request_is_not_reported_as_a_damaged_file(aws, method):
    aws.bucket.upload_file(ROOT / "tests/stored/format2/default/model.json", "run/model.json")
    aws.should_deny = lambda request: request.method in ("GET", method)
    for read in (
        lambda: TMLCClassifier.load("s3://my-bucket/run"),
        lambda: read_settings("s3://my-bucket/run/model.json"),
    ):
        with pytest.raises(StorageError, match=r"Cannot access .*my-bucket/run.*\(HTTP 403\)"):
            read()


def test_data_is_read_from_literal_keys_and_a_denied_read_is_reported(aws, parquet):
    aws.bucket.upload_file(parquet, "set #2?/50% café.parquet")
    locations = ["s3://my-bucket/set #2?", "s3://my-bucket/set #2?/50% café.parquet"]
    assert [open_source(location).n_rows for location in locations] == [101, 101]
    aws.bucket.put_object(Key="tiny.csv", Body=b"a,label\n1,x\n")  # shorter than the error response
    aws.should_deny = lambda request: request.method == "GET"
    for location in [*locations, "s3://my-bucket/tiny.csv"]:
        with pytest.raises(StorageError, match="HTTP 403"):
            open_source(location)
