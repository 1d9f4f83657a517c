"""Moto on loopback, behind a proxy that enforces IAM policies. Moto's built-in check ignores most conditions."""

import re
from fnmatch import fnmatchcase
from io import BytesIO

from moto.core import DEFAULT_ACCOUNT_ID as ACCOUNT
from moto.ec2.models import ec2_backends
from moto.iam.models import iam_backends
from moto.server import DomainDispatcherApplication, create_backend_app
from werkzeug import Request, Response

REGION = "us-west-2"
DENIED = "<Error><Code>AccessDenied</Code><Message>Access Denied</Message></Error>"


def to_list(value):
    return value if isinstance(value, list) else [value]


def is_allowed_by(statement, action, resource, context):
    conditions = [pair for operator in statement.get("Condition", {}).values() for pair in operator.items()]
    return (
        action in to_list(statement["Action"])
        and any(fnmatchcase(resource, pattern) for pattern in to_list(statement["Resource"]))
        and all(key in context and fnmatchcase(context[key], pattern) for key, pattern in conditions)
    )


class IamProxy:
    """A WSGI application. An access key that has no entry in `policies` has all permissions."""

    def __init__(self):
        self.moto = DomainDispatcherApplication(create_backend_app)
        self.policies = {}  # maps an access key to its policy statements
        self.allowed, self.denied = [], []  # (key, action, resource, context), for the keys that have a policy
        self.copy_count = 0
        self.should_deny = lambda request: False

    def __call__(self, environ, start_response):
        body = Request(environ).get_data()
        request, forwarded = (Request(environ | {"wsgi.input": BytesIO(body)}) for _ in range(2))
        key, service = re.search(r"Credential=([^/]+)/\d+/[^/]+/(\w+)", request.headers["Authorization"]).groups()
        self.copy_count += "x-amz-copy-source" in request.headers
        denial = Response(DENIED, 403, mimetype="application/xml")
        if self.should_deny(request):
            return denial(environ, start_response)
        for permission in (
            {"s3": list_s3_permissions, "ec2": iter_ec2_permissions}[service](request) if key in self.policies else ()
        ):
            (self.allowed if self.is_permitted(key, *permission) else self.denied).append((key, *permission))
            if not self.is_permitted(key, *permission):
                return denial(environ, start_response)
        response = Response.from_app(self.moto, forwarded.environ, buffered=True)
        if response.status_code == 404 and key in self.policies:
            # S3 returns 404 for an absent key only to callers with s3:ListBucket.
            bucket = request.path.split("/")[1]
            response = response if self.is_permitted(key, "s3:ListBucket", f"arn:aws:s3:::{bucket}", {}) else denial
        return (
            response(environ, start_response) if response is denial else self.forward_response(response, start_response)
        )

    def is_permitted(self, key, *permission):
        return any(is_allowed_by(statement, *permission) for statement in self.policies[key])

    @staticmethod
    def forward_response(response, start_response):
        start_response(response.status, list(response.headers))
        return response.response


def list_s3_permissions(request):
    """Return the permissions that AWS requires for a request, as (action, resource, context)."""
    bucket, _, key = request.path[1:].partition("/")
    arn = f"arn:aws:s3:::{bucket}"
    if key:
        delete_action = "AbortMultipartUpload" if "uploadId" in request.args else "DeleteObject"
        action = {"GET": "GetObject", "HEAD": "GetObject", "DELETE": delete_action}.get(request.method, "PutObject")
        return [(f"s3:{action}", f"{arn}/{key}", {})]
    if "delete" in request.args:
        keys = re.findall("<Key>(.*?)</Key>", request.get_data(as_text=True))
        return [("s3:DeleteObject", f"{arn}/{key}", {}) for key in keys]
    context = {"s3:prefix": request.args["prefix"]} if "prefix" in request.args else {}
    return [("s3:ListBucket" if request.method in ("GET", "HEAD") else "s3:CreateBucket", arn, context)]


def iter_ec2_permissions(request):
    form, arn = request.form, f"arn:aws:ec2:{REGION}:{ACCOUNT}"
    action = f"ec2:{form['Action']}"
    if action == "ec2:RunInstances":
        tags = {f"aws:RequestTag/{form[name]}": form[f"{name[:-3]}Value"] for name in form if name.endswith(".Key")}
        yield action, f"{arn}:instance/new", tags
        yield action, f"arn:aws:ec2:{REGION}::image/any", {}
        for resource_type in ("key-pair", "network-interface", "security-group", "subnet", "volume"):
            yield action, f"{arn}:{resource_type}/any", {}
        if tags:
            yield "ec2:CreateTags", f"{arn}:instance/new", {"ec2:CreateAction": "RunInstances"}
        for role in iam_backends[ACCOUNT]["global"].get_instance_profile(form["IamInstanceProfile.Name"]).roles:
            yield "iam:PassRole", role.arn, {"iam:PassedToService": "ec2.amazonaws.com"}
        if (parameter := form["ImageId"].removeprefix("resolve:ssm:")) != form["ImageId"]:
            yield "ssm:GetParameters", f"arn:aws:ssm:{REGION}::parameter{parameter}", {}
    elif action.startswith("ec2:Describe"):
        yield action, "*", {}
    else:
        instances = [form[name] for name in form if name.startswith(("InstanceId.", "ResourceId."))]
        assert instances, f"unsupported action {action}"
        for instance in instances:
            tags = ec2_backends[ACCOUNT][REGION].get_instance(instance).get_tags()
            yield action, f"{arn}:instance/{instance}", {f"aws:ResourceTag/{tag['key']}": tag["value"] for tag in tags}
