"""A trial run reaches its own servers and downloads files, and nothing else. The servers here are real and local."""

import contextlib
import http.server
import json
import os
import platform
import socket
import ssl
import sys
import threading

import pytest
from click.testing import CliRunner
from harness import OOMWISE, TORCHRUN, with_prelude
from trial_machine import under

from oomwise.cli import _oomwise as cli
from oomwise.supervise.trial_run import landlock, running
from oomwise.supervise.trial_run.network.certificates import Authority
from oomwise.supervise.trial_run.network.downloads import Downloads

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")

# The overlay comes with a network namespace, and Landlock with the filter.
GUARDS = ("overlay", "overlay as ordinary", "landlock", "landlock as ordinary")
# The job takes this address for another machine's, so it asks the proxy.
REMOTE = "127.0.0.77"
COMMIT = "a" * 40
# Refuses `unshare` and `mount`, as Docker's default profile does, and becomes the command.
LIKE_DOCKER = """
import ctypes, os, struct, sys
steps = [(0x20, 0, 0, 0), (0x15, 2, 0, 272), (0x15, 1, 0, 165), (6, 0, 0, 0x7FFF0000), (6, 0, 0, 0x50001)]
program, libc = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *one) for one in steps)), ctypes.CDLL(None)
assert libc.prctl(38, 1, 0, 0, 0) == 0 == libc.prctl(22, 2, struct.pack("HP", 5, ctypes.addressof(program)), 0, 0)
os.execv(sys.argv[1], sys.argv[1:])
"""


class Handler(http.server.BaseHTTPRequestHandler):
    def answer(self):
        self.server.requests.append(f"{self.command} {self.path}")
        self.rfile.read(int(self.headers["Content-Length"] or 0))
        self.send_response(302 if self.path == "/moved.pt" else 200)
        headers = {"Location": "/store?signature=1", "ETag": '"1"', "X-Repo-Commit": COMMIT, "Content-Length": "7"}
        if self.path == "/unsized.pt":
            del headers["Content-Length"]
        for name, value in headers.items():
            if name != "Location" or self.path == "/moved.pt":
                self.send_header(name, value)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else b"weights")

    do_GET = do_HEAD = do_POST = do_PUT = answer

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def serving(host="127.0.0.1", context=None):
    with http.server.ThreadingHTTPServer((host, 0), Handler) as server:
        server.requests, server.url = [], f"http{'s' * bool(context)}://{host}:{server.server_port}"
        if context:
            server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@under(*GUARDS)
def test_no_other_server_is_reached_by_tcp_udp_or_a_unix_socket(machine):
    with (
        serving() as web,
        socket.socket(type=socket.SOCK_DGRAM) as statistics,
        socket.socket(socket.AF_UNIX) as daemon,
        socket.socket(socket.AF_UNIX) as abstract,
    ):
        statistics.bind(("127.0.0.1", 0))
        daemon.bind(path := str(machine.home / "daemon.sock"))
        os.chmod(path, 0o777)
        abstract.bind(f"\0{path}")
        daemon.listen(), abstract.listen()

        seen = machine.run_source(
            f"""
            import socket
            udp, statistics = socket.socket(type=socket.SOCK_DGRAM), {statistics.getsockname()}
            udp.sendto(b"loss", statistics), attempt(lambda: udp.sendmsg([b"loss"], [], 0, statistics))
            unix = [attempt(lambda: socket.socket(socket.AF_UNIX).connect(name)) for name in ("{path}", "\\0{path}")]
            print(json.dumps([attempt(lambda: socket.create_connection({web.server_address})), *unix]))
            """
        )

        assert seen == ["ECONNREFUSED"] * 3
        with pytest.raises(BlockingIOError):
            statistics.recv(9, socket.MSG_DONTWAIT)


@under(*GUARDS)
def test_a_job_reaches_its_own_servers_also_by_the_machines_name(machine):
    assert (
        machine.run_source(
            """
        import http.server, socket, threading, urllib.request
        server = http.server.HTTPServer(("", 0), http.server.SimpleHTTPRequestHandler)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        (unix := socket.socket(socket.AF_UNIX)).bind(f"\\0own-{os.getpid()}")
        unix.listen()
        socket.socket(socket.AF_UNIX).connect(unix.getsockname())
        urls = [f"http://{host}:{server.server_port}" for host in ("localhost", "127.0.0.1", socket.gethostname())]
        print(json.dumps([urllib.request.urlopen(url).status for url in urls]))
        """
        )
        == [200] * 3
    )


@under("overlay")
def test_a_port_that_another_job_holds_is_free(machine):
    with serving() as other:
        bind = f"import socket; print(json.dumps(attempt(lambda: socket.create_server({other.server_address}))))"

        assert machine.run_source(bind) == "done"


@pytest.mark.parametrize("is_secure", [False, True])
@under(*GUARDS)
def test_files_are_downloaded_and_nothing_is_sent(machine, is_secure):
    authority = Authority(machine.top / "authority")
    with serving(REMOTE, authority.context_for(REMOTE) if is_secure else None) as server:
        seen = machine.run_source(
            f"""
            from urllib.request import HTTPError, Request, urlopen
            def ask(method, path, data=None):
                try:
                    return urlopen(Request("{server.url}" + path, data, method=method)).read().decode()
                except HTTPError as error:
                    return error.code
            downloads = [ask("GET", path) for path in ("/model.pt", "/moved.pt", "/unsized.pt")]
            others = [ask("GET", "/ping"), ask("GET", "/a.send?loss=1"), ask("PUT", "/model.pt", bytes(3_000_000))]
            print(json.dumps(downloads + others))
            """,
            env={"SSL_CERT_FILE": authority.certificate},
        )

    assert seen == ["weights"] * 3 + [403] * 3
    assert server.requests == ["GET /model.pt", "GET /moved.pt", "GET /store?signature=1", "GET /unsized.pt"]
    assert machine.access["refused"] == [f"a {method} to {REMOTE}" for method in ("GET", "GET", "PUT")]


@under("overlay")
def test_a_server_that_is_not_trusted_outside_is_not_trusted_inside(machine):
    with serving(REMOTE, Authority(machine.top / "authority").context_for(REMOTE)) as server:
        errors = machine.start("-c", f"import urllib.request as u; u.urlopen('{server.url}/model.pt')").communicate()[1]

    assert "502" in errors and server.requests == []


def test_the_authority_passes_the_strict_checks_of_newer_pythons(tmp_path):
    authority = Authority(tmp_path / "authority")
    context = ssl.create_default_context(cafile=authority.certificate)
    context.verify_flags |= ssl.VERIFY_X509_STRICT

    with (
        serving(context=authority.context_for(name := "models.example")) as server,
        context.wrap_socket(socket.create_connection(server.server_address), server_hostname=name) as connection,
    ):
        assert connection.getpeercert()["subjectAltName"] == (("DNS", name),)


@pytest.mark.parametrize(
    ("method", "url", "is_download"),
    [
        ("GET", "https://huggingface.co/api/datasets/a/b/tree/main?recursive=true", True),
        ("POST", "https://huggingface.co/api/datasets/a/b/paths-info/main", True),
        ("POST", "https://huggingface.co/api/models/a/paths-info/commit/main", False),
        ("POST", "https://huggingface.co/api/models/a/b/commit/main", False),
        ("DELETE", "https://huggingface.co/api/repos/delete", False),
        ("GET", "https://github.com/pytorch/vision/zipball/main", True),
        ("GET", "https://huggingface.co.example/ping", False),
        ("GET", "https://push.example/key/done,%20loss%200.123", False),
        ("GET", "https://push.example/done.php", False),
    ],
)
def test_what_counts_as_a_download(method, url, is_download):
    assert Downloads().is_download(method, url) == is_download


@pytest.mark.needs(huggingface_hub="0.30")
@under("overlay", "landlock")
def test_a_model_from_a_mirror_of_the_hub_is_downloaded_and_kept(machine):
    with serving() as hub:
        machine.run_source(
            "import huggingface_hub as hub; print(json.dumps(hub.hf_hub_download('a/b', 'model.bin')))",
            env={"HF_ENDPOINT": hub.url},
        )

    kept = machine.home / ".cache/huggingface/hub/models--a--b/snapshots" / COMMIT / "model.bin"
    assert kept.read_text() == "weights"


@under("overlay", "landlock")
def test_with_the_flag_the_network_is_the_machines(machine):
    with serving() as server:
        post = f"import urllib.request as u; print(u.urlopen('{server.url}/log', b'loss').status)"

        assert machine.run_source(post, may_use_network=True) == 200 and server.requests == ["POST /log"]


@pytest.mark.variant
@pytest.mark.needs(mlflow_skinny="3", wandb="0.20")
@under("overlay", "landlock")
def test_a_job_with_trackers_runs_and_they_get_nothing(machine):
    with serving(REMOTE) as server:
        machine.run_source(
            f"""
            import mlflow, wandb
            mlflow.set_tracking_uri("{server.url}"), mlflow.set_experiment("first")
            with mlflow.start_run(), wandb.init(project="first"):
                mlflow.log_metric("loss", 1), mlflow.log_artifact("train.py"), wandb.log({{"loss": 1}})
            print(0)
            """,
            env={"WANDB_BASE_URL": server.url},
        )

    assert server.requests == []


@pytest.mark.parametrize(("command", "host"), [("fit", "127.0.0.1"), ("fix", REMOTE), ("fix", "127.0.0.1")])
@pytest.mark.variant(after=1)
def test_a_job_that_needs_the_network_gets_one_line_and_then_runs_with_the_flag(project, command, host):
    if running.best_network_guard(running.best_guard()) == "none":
        pytest.skip("the system cannot guard the network")
    with serving(host) as server:
        project.write(with_prelude(f"import urllib.request as u; u.urlopen('{server.url}', b'x'); train_step()"))

        refused = project.oomwise(command, "train.py")
        assert refused.returncode == 2 and refused.stderr.count("add --network\n") == 1 and server.requests == []
        assert project.oomwise(command, "--network", "train.py").returncode == 0 and server.requests == ["POST /"]


def test_where_the_network_cannot_be_guarded_nothing_runs_without_a_flag(tmp_path, monkeypatch):
    monkeypatch.setattr(running, "best_network_guard", lambda _: "none")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "train.py").touch()

    errors = [CliRunner().invoke(cli, ["fit", *flag, "train.py"]).exception for flag in ([], ["--network"])]

    assert "add --unguarded" in str(errors[0]) and "never imported torch" in str(errors[1])


@pytest.mark.variant
@pytest.mark.skipif(platform.machine() != "x86_64" or not landlock.version(), reason="needs x86-64 and Landlock")
def test_in_a_sandbox_like_dockers_ranks_and_workers_run_and_a_tracker_gets_nothing(project):
    with serving() as tracker:
        source = f"""
            import contextlib, urllib.request
            torch.distributed.init_process_group("gloo")
            for rows in torch.utils.data.DataLoader(torch.ones(8, 1), 2, num_workers=1):
                torch.distributed.all_reduce(train_step(len(rows)).detach())
                with contextlib.suppress(OSError):
                    urllib.request.urlopen("{tracker.url}", b"loss")
            torch.save(net.state_dict(), "last.pt")
            torch.distributed.destroy_process_group()
        """
        project.write(with_prelude(source))
        # Other tests may have data in /dev/shm meanwhile.
        command = [*OOMWISE, "fix", "--json", "--unguarded", "--", *TORCHRUN, "train.py"]
        done = project.call([sys.executable, "-c", LIKE_DOCKER, *command])

    assert done.returncode == 0 and json.loads(done.stdout)["fixes"] == [], done.stderr
    assert "an overlay is not allowed" in done.stderr and "the network" not in done.stderr
    assert tracker.requests == [] and not (project.folder / "last.pt").exists()
