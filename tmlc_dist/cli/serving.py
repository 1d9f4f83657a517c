"""`tmlc serve` and `tmlc export`."""

import argparse
import time
from functools import partial

from tmlc_dist.cli import common
from tmlc_dist.cli.parsers import add_command, add_model_argument, make_bounded_parser
from tmlc_dist.cli.scoring import add_policy_flags, build_policy, resolve_model_location
from tmlc_dist.errors import OutputError


def add_commands(commands: argparse._SubParsersAction) -> None:
    serve_parser = add_command(commands, "serve", "answer requests over HTTP", run_serve)
    add_model_argument(serve_parser)
    add = serve_parser.add_argument
    add("--host", default="127.0.0.1", help="the address to listen on (default: 127.0.0.1, this machine only)")
    add("--port", type=int, default=8000, help="(default: 8000)")
    size_help = "the largest request, in MiB (default: 16)"
    add("--max-request-mb", type=make_bounded_parser(int, 1), default=16, metavar="N", help=size_help)
    add("--workers", type=make_bounded_parser(int, 1), metavar="N", help="run N replicas on Ray Serve, one core each")
    add("--local", action="store_true", help="run in this process, even with RAY_ADDRESS set")
    add_policy_flags(serve_parser)

    export_parser = add_command(commands, "export", "write the model as one ONNX file", run_export)
    add_model_argument(export_parser)
    export_parser.add_argument("--out", required=True, metavar="FILE", help="an .onnx file, or such a URI")
    export_parser.add_argument("--overwrite", action="store_true", help="replace FILE if it exists")
    add_policy_flags(export_parser)


def run_serve(arguments: argparse.Namespace) -> None:
    from tmlc_dist.ensemble import serialization
    from tmlc_dist.serving import app
    from tmlc_dist.workflows.execution import uses_ray

    model = serialization.load_model(resolve_model_location(arguments))
    make_app = partial(app.create_app, model, build_policy(model, arguments), arguments.max_request_mb * 2**20)
    if uses_ray(arguments.local, arguments.workers):
        from tmlc_dist.distributed.serving import deploy_app

        with app.open_listener(arguments.host, arguments.port) as probe:  # Ray is slow to detect a port in use
            port = probe.getsockname()[1]
        with deploy_app(make_app, arguments.host, port, arguments.workers or 1):
            _print_address(arguments.host, port)
            while True:
                time.sleep(3600)
    asgi_app = make_app()
    with app.open_listener(arguments.host, arguments.port) as listener:
        _print_address(arguments.host, listener.getsockname()[1])
        app.run_server(asgi_app, listener)


def _print_address(host: str, port: int) -> None:
    from tmlc_dist.serving.app import ENDPOINTS

    address = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
    print(f"Serving on {address} with {ENDPOINTS}. Ctrl-C stops it.", flush=True)


def run_export(arguments: argparse.Namespace) -> None:
    from tmlc_dist.ensemble import serialization
    from tmlc_dist.serving.export import to_onnx
    from tmlc_dist.support import storage

    location = common.resolve_output_path(arguments.out)
    if not location.lower().endswith(".onnx"):
        raise OutputError(f"{location} is not the name of an ONNX file. End --out in .onnx.")
    if storage.has_entry(location) and not arguments.overwrite:
        raise OutputError(f"{location} already exists. Choose another path, or pass --overwrite.")
    model = serialization.load_model(resolve_model_location(arguments))
    content = to_onnx(model, build_policy(model, arguments))
    storage.remove_partial_files(location)
    storage.write_bytes(location, content)
    inputs = ", ".join(f"{view.name} ({view.width:,})" for view in model.schema)
    print(f"Wrote {location} ({len(content) / 1e6:.2f} MB). Its inputs and their widths are {inputs}.")
