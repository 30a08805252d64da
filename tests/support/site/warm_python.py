"""Saves the seconds that each Python process of a test would spend importing torch and MLflow.

One server imports them. A new `python SCRIPT` or `python -m MODULE` hands it its arguments, variables, folder and
streams, and the server forks a process that runs the program. The first process stays as a proxy: it passes signals
on, ends as the fork ends, and takes the fork with it if it is killed. Ray's workers start this way too.

`python -c`, Ray's daemons, and any process whose WARM_PYTHON is empty start as usual.
"""

import contextlib
import gc
import json
import os
import signal
import socket
import sys

VARIABLE = "WARM_PYTHON"
"""The server's folder. It holds the socket, and for each proxy a file that names its fork."""

# Not Ray or Hugging Face, which read their variables as they are imported.
LIBRARIES = (
    "torch._dynamo torch.profiler._cupti_monitor pandas pyarrow.compute pyarrow.dataset pyarrow.parquet "
    "s3fs requests jsonschema tokenizers rich.progress pytest mlflow mlflow.store.tracking.sqlalchemy_store "
    "raytrain.cli raytrain.api.training raytrain.launch.driver raytrain.engine.worker "
    "raytrain.engine.checkpoint.trained raytrain.tasks.language raytrain.tasks.classifier "
    "raytrain.warm_start.initialization raytrain.models.recurrent raytrain.data.text.tokenizers.existing"
)
FORWARDED = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


def delegate():
    """Returns only if this process is to run its program itself."""
    folder = os.environ.get(VARIABLE)
    arguments = [argument for argument in sys.orig_argv[1:2] if argument != "-u"] + sys.orig_argv[2:]
    if not folder or not _is_delegated(arguments) or sys.stdout.encoding != "utf-8":
        return
    connection = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    connection.connect(f"{folder}/socket")
    request = {"arguments": arguments, "variables": dict(os.environ), "folder": os.getcwd(), "path": sys.path}
    socket.send_fds(connection, [json.dumps({**request, "proxy": os.getpid()}).encode()], [0, 1, 2])
    fork = int(connection.recv(32))
    for number in FORWARDED:
        signal.signal(number, lambda received, _: os.kill(fork, received))
    status = int(connection.recv(32) or 1)
    if status < 0:
        with contextlib.suppress(OSError):  # SIGKILL can have no handler.
            signal.signal(-status, signal.SIG_DFL)
        os.kill(os.getpid(), -status)
    os._exit(status)


def _is_delegated(arguments):
    if not arguments or arguments[0].startswith("-"):
        return arguments[:1] == ["-m"] and not arguments[1].startswith("ray.")
    script = arguments[0]
    is_rays = "/site-packages/ray/" in script or script.endswith(("/ray", "/on_ray/internals.py"))
    return script.endswith("/default_worker.py") or not is_rays


def fork_of(pid):
    """The process that does the work of `pid`, if that is a proxy."""
    with contextlib.suppress(KeyError, FileNotFoundError):
        return int(os.readlink(f"{os.environ[VARIABLE]}/{pid}"))
    return None


def serve(folder, listener):
    """Returns only in a fork, with its request. It ends with the test session, whose pipe is its standard input."""
    import selectors

    selector = selectors.DefaultSelector()
    selector.register(listener, selectors.EVENT_READ, ("asked", None, None, None))
    selector.register(sys.stdin, selectors.EVENT_READ, ("closed", None, None, None))
    while True:
        key, _ = selector.select()[0]
        event, fork, connection, link = key.data
        if event == "closed":
            os._exit(0)
        elif event == "proxy ended":
            selector.unregister(connection)
            os.kill(fork, signal.SIGKILL)
        elif event == "fork ended":
            status = os.waitstatus_to_exitcode(os.waitpid(fork, 0)[1])
            os.remove(link)
            os.close(selector.unregister(key.fd).fd)
            with connection, contextlib.suppress(KeyError, OSError):
                selector.unregister(connection)
                connection.send(b"%d" % status)
        else:
            connection, _ = listener.accept()
            message, streams, _, _ = socket.recv_fds(connection, 1 << 20, 3)
            if not message:
                continue
            request = json.loads(message)
            fork = os.fork()
            for number, stream in enumerate(streams):
                if fork == 0:
                    os.dup2(stream, number)
                os.close(stream)
            if fork == 0:
                _close_inherited(selector, connection)
                return request
            link = f"{folder}/{request['proxy']}"
            os.symlink(str(fork), link)
            selector.register(os.pidfd_open(fork), selectors.EVENT_READ, ("fork ended", fork, connection, link))
            selector.register(connection, selectors.EVENT_READ, ("proxy ended", fork, connection, link))
            with contextlib.suppress(OSError):
                connection.send(b"%d" % fork)


def _close_inherited(selector, connection):
    for key in selector.get_map().values():
        if isinstance(key.fileobj, socket.socket):
            key.fileobj.close()
        elif key.fd != 0:
            os.close(key.fd)
    selector.close()
    connection.close()


def import_libraries():
    import importlib

    gc.disable()
    for name in LIBRARIES.split():
        with contextlib.suppress(ImportError):
            importlib.import_module(name)
    models = [importlib.import_module("pydantic").BaseModel]
    for model in models:  # raytrain's would each build their validator at first use.
        models += model.__subclasses__()
        if model.__module__.startswith("raytrain."):
            model.model_rebuild()
    gc.collect()
    gc.enable()


def run(request):
    """As `python ARGUMENTS` would have."""
    import runpy
    import tempfile

    import pretend

    os.setpgrp()
    os.chdir(request["folder"])
    os.environ.clear()
    os.environ.update(request["variables"])
    tempfile.tempdir = None
    sys.stdin = os.fdopen(0, closefd=False)
    sys.stdout = os.fdopen(1, "w", buffering=1, closefd=False)
    sys.stderr = os.fdopen(2, "w", buffering=1, errors="backslashreplace", closefd=False)
    sys.path_importer_cache.clear()
    pretend.install()
    program, *arguments = request["arguments"]
    if program == "-m":
        sys.path[:] = [os.getcwd(), *request["path"]]
        sys.argv[:] = arguments
        runpy.run_module(arguments[0], run_name="__main__", alter_sys=True)
    else:
        sys.path[:] = [os.path.dirname(os.path.realpath(program)), *request["path"]]
        sys.argv[:] = [program, *arguments]
        runpy.run_path(os.path.abspath(program), run_name="__main__")


def main():
    import atexit
    import select

    exit_status = None

    @atexit.register  # First, so that it is called last.
    def exit_without_freeing_modules():
        """Freeing them takes longer than most commands do."""
        if isinstance(exit_status, int):
            sys.stdout.flush()
            sys.stderr.flush()
            os._exit(exit_status)

    listener = socket.socket(fileno=int(sys.argv[2]))
    select.select([listener, sys.stdin], [], [])  # Many tests start no process.
    import_libraries()
    try:
        run(serve(sys.argv[1], listener))
        exit_status = 0
    except SystemExit as error:
        exit_status = error.code or 0
        raise


if __name__ == "__main__":
    main()
