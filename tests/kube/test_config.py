"""What a kubeconfig says reaches the API server, which here is a stand-in on loopback."""

import asyncio
import base64
import contextlib
import datetime
import http.server
import json
import os
import socket
import ssl
import sys
import threading

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from gangflow import GangflowError
from gangflow.kube import rbac
from gangflow.kube.api import JOBS, PODS, SECRETS, Api
from gangflow.kube.config import connect
from support import flows


class Handler(http.server.BaseHTTPRequestHandler):
    """Grants every permission but exec."""

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        self.server.requests.append(self)
        reply = json.dumps({"status": {"allowed": b'"exec"' not in body, "resourceRules": self.server.rules}}).encode()
        self.send_response(401 if "expired" in self.headers.get("Authorization", "") else 200)
        self.send_header("Content-Length", str(len(reply)))
        self.end_headers()
        self.wfile.write(reply)

    def log_message(self, *_):
        pass


@pytest.fixture
def server():
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.requests, server.rules, server.url = [], [], f"http://127.0.0.1:{server.server_port}"
        server.socket.listen(64)  # the permissions are asked for all at once
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def configure(project, monkeypatch):
    """Writes the cluster and the user to files in separate folders, and lists both."""

    def configure(cluster, user, context=()):
        context = {"cluster": "home", "user": "me", "namespace": "team"} | dict(context)
        first = {"current-context": "a", "contexts": [{"name": "a", "context": context}]}
        first["clusters"] = [{"name": "home", "cluster": cluster}]
        second = {"users": [{"name": "me", "user": user}], "clusters": [{"name": "home", "cluster": {}}]}
        files = [project.write(name, json.dumps(it)) for name, it in (("a/config", first), ("b/config", second))]
        project.env["KUBECONFIG"] = os.pathsep.join(map(str, files))
        monkeypatch.setattr(os, "environ", project.env)

    return configure


def post(times=1):
    async def send():
        async with connect(None).client as client:
            await asyncio.gather(*(client.send("POST", "/path", json={}) for _ in range(times)))

    asyncio.run(send())


PLUGIN = {"exec": {"apiVersion": "client.authentication.k8s.io/v1", "command": "./login"}}


@pytest.mark.parametrize("user", [{"tokenFile": "token"}, PLUGIN, {"token": "", "tokenFile": "", **PLUGIN}])
def test_a_path_is_relative_to_its_own_file_and_an_empty_field_is_absent(project, configure, server, user):
    project.write("b/token", "made-up\n")
    project.write("b/login", """#!/bin/sh\necho '{"status": {"token": "made-up"}}'""").chmod(0o700)
    configure({"server": server.url}, user)
    post()
    assert server.requests[0].headers["Authorization"] == "Bearer made-up"


def test_a_plugin_runs_once_for_many_requests_and_once_more_when_its_token_has_expired(project, configure, server):
    ran = project.folder / "ran"
    project.write(
        "b/login",
        f"""#!/bin/sh\ntest -e {ran} && token=fresh || token=expired\necho $GIVEN $1 >> {ran}
        printf '{{"status": {{"token": "%s"}}}}' $token""",
    ).chmod(0o700)
    configure(
        {"server": server.url}, {"exec": PLUGIN["exec"] | {"args": ["b"], "env": [{"name": "GIVEN", "value": "a"}]}}
    )
    post(times=5)
    assert ran.read_text() == "a b\n" * 2
    assert [it.headers["Authorization"] for it in server.requests].count("Bearer fresh") == 5


def test_a_servers_own_path_is_kept_and_a_password_is_sent(configure, server):
    configure({"server": f"{server.url}/clusters/one/"}, {"username": "me", "password": "made-up"})
    post()
    request = server.requests[0]
    assert (request.path, request.headers["Authorization"]) == ("/clusters/one/path", "Basic bWU6bWFkZS11cA==")


def test_a_user_who_acts_as_another_does_so(configure, server):
    configure({"server": server.url}, {"token": "made-up", "as": "trainer", "as-groups": ["a", "b"]})
    post()
    headers = server.requests[0].headers
    assert (headers["Impersonate-User"], headers.get_all("Impersonate-Group")) == ("trainer", ["a", "b"])


def test_a_clusters_proxy_is_used(configure, server):
    configure({"server": server.url, "proxy-url": server.url}, {})
    post()
    assert server.requests[0].path == f"{server.url}/path"  # only a proxy is sent the whole URL


def test_a_proxys_refusal_does_not_show_its_password(configure, server):
    configure({"server": "https://127.0.0.1:1", "proxy-url": server.url.replace("//", "//me:made-up@")}, {})
    with pytest.raises(ConnectionError, match=r"^501") as refusal:  # the stand-in knows no CONNECT
        post()
    assert "made-up" not in str(refusal.value)


def test_a_socks_proxy_is_asked_for_the_server_by_name(configure, server):
    asked = []

    def serve():
        with listener.accept()[0] as peer:
            peer.recv(64)
            peer.sendall(b"\5\0")  # no password is needed
            asked.append(peer.recv(64))
            peer.sendall(b"\5\0\0\1" + bytes(6))  # connected
            Handler(peer, ("", 0), server)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=serve, daemon=True).start()
        configure({"server": "http://api.test", "proxy-url": f"socks5://127.0.0.1:{listener.getsockname()[1]}"}, {})
        post()
    assert b"api.test" in asked[0] and server.requests[0].path == "/path"


def test_a_clusters_tls_server_name_is_asked_for(configure):
    names, tls = [], ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.sni_callback = lambda _, name, __: names.append(name)

    def greet():
        with listener.accept()[0] as peer, contextlib.suppress(ssl.SSLError):  # it has no certificate
            tls.wrap_socket(peer, server_side=True)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=greet, daemon=True).start()
        configure({"server": f"https://127.0.0.1:{listener.getsockname()[1]}", "tls-server-name": "api.test"}, {})
        with pytest.raises(ConnectionError):
            post()
    assert names == ["api.test"]


def self_signed(host):
    """A certificate and its key, as PEM."""
    key, name = ec.generate_private_key(ec.SECP256R1()), x509.Name.from_rfc4514_string(f"CN={host}")
    span = datetime.datetime(2000, 1, 1), datetime.datetime(2100, 1, 1)
    made = x509.CertificateBuilder(name, name, key.public_key(), 1, *span)
    made = made.add_extension(x509.SubjectAlternativeName([x509.DNSName(host)]), False).sign(key, hashes.SHA256())
    pem = serialization.Encoding.PEM
    return made.public_bytes(pem), key.private_bytes(
        pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )


@pytest.mark.parametrize("form", ["data", "files", "files saved on Windows"])
def test_the_server_and_the_user_prove_themselves_by_certificates(project, configure, server, form):
    (theirs, their_key), (ours, our_key) = self_signed("api.test"), self_signed("me")
    tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cadata=ours.decode())
    tls.load_cert_chain(project.write("server.pem", theirs + their_key))
    tls.verify_mode, tls.verify_flags = ssl.CERT_REQUIRED, ssl.VERIFY_DEFAULT
    server.socket = tls.wrap_socket(server.socket, server_side=True)

    def field(name, pem):
        if form == "data":
            return {f"{name}-data": base64.b64encode(pem).decode()}
        return {
            name: str(project.write(name, pem if form == "files" else b"\xef\xbb\xbf" + pem.replace(b"\n", b"\r\n")))
        }

    cluster = {"server": server.url.replace("http", "https"), "tls-server-name": "api.test"}
    user = field("client-certificate", ours) | field("client-key", our_key)
    configure(cluster | field("certificate-authority", theirs), user)
    post()
    for doubted in (cluster, cluster | field("certificate-authority", self_signed("api.test")[0])):
        configure(doubted, user)
        with pytest.raises(ConnectionError, match="CERTIFICATE_VERIFY_FAILED"):
            post()
    configure(cluster | {"insecure-skip-tls-verify": True}, user)
    post()
    configure(cluster | {"insecure-skip-tls-verify": True}, {})
    with pytest.raises(ConnectionError):
        post()
    assert len(server.requests) == 2


def test_only_the_permissions_that_no_rule_shows_are_asked_about(configure, server):
    configure({"server": server.url}, {})
    server.rules += [
        {"verbs": ["*"], "apiGroups": ["batch"], "resources": ["jobs"]},
        {"verbs": ["get"], "apiGroups": [""], "resources": ["pods"]},
        {"verbs": ["get"], "apiGroups": ["*"], "resources": ["*"], "resourceNames": ["only-this"]},
    ]
    needed = [
        rbac.Permission(JOBS, ("create",)),
        rbac.Permission(PODS, ("get",)),
        rbac.Permission(PODS, ("get",), "exec"),
        rbac.Permission(SECRETS, ("get",)),
    ]

    async def ask():
        return await rbac.missing(Api(connect(None), None, print), needed)

    assert asyncio.run(ask()) == ["get pods/exec"]
    assert [request.path.rpartition("subject")[2] for request in server.requests] == [
        "rulesreviews",
        *["accessreviews"] * 2,
    ]


def test_the_launcher_keeps_its_certificate_authorities(project):
    code = """if True:
        import os, ssl, types
        from gangflow.gang.backends import base, registry
        from gangflow.core.settings import Settings
        records = types.SimpleNamespace(store=None)
        registry.BACKENDS[0].create(base.BackendContext(records, Settings({}), print))
        print(os.environ["SSL_CERT_FILE"], ssl.create_default_context().cert_store_stats()["x509"])
    """
    file = str(project.write("authority.pem", self_signed("authority")[0]))
    assert project.command(sys.executable, "-c", code, env={"SSL_CERT_FILE": file}).wait().stdout == f"{file} 1\n"


@pytest.mark.parametrize(
    ("cluster", "context", "message"),
    [
        ({"sever": "https://127.0.0.1:1"}, {}, "cluster 'home' has no server"),
        ({"server": "https://127.0.0.1:port"}, {}, "cannot be used .*Port could not be"),
        ({"server": "https://127.0.0.1:1", "certificate-authority-data": "é"}, {}, "authority-data is not base64"),
        ({"server": "127.0.0.1:1"}, {}, "must look like https://"),
        ({"server": "https://127.0.0.1:1", "proxy-url": "127.0.0.1:2"}, {}, "proxy-url must begin with http://"),
        ({"server": "https://127.0.0.1:1", "certificate-authority": "absent"}, {}, "No such file .*a/absent"),
        ({"server": "https://127.0.0.1:1"}, {"user": "mee"}, r"no user 'mee'\. Did you mean 'me'"),
    ],
)
def test_a_mistake_in_a_kubeconfig_is_named(configure, cluster, context, message):
    configure(cluster, {}, context)
    with pytest.raises(GangflowError, match=message):
        connect(None)


def test_a_missing_permission_is_named_before_anything_is_created_or_run(project, configure, server):
    configure({"server": server.url}, {})
    project.flow(flows.gang("pass", "kubernetes"))
    run = project.run("run", code=1)
    assert "In the namespace 'team' you may not: get pods/exec, create pods/exec." in run.stderr
    assert {request.path.rpartition("/")[2] for request in server.requests} == {
        "selfsubjectaccessreviews",
        "selfsubjectrulesreviews",
    }
    assert "[start]" not in run.text
