"""The HTTP server's own settings, checked before the model loads."""

import os
from pathlib import Path

import msgspec

from stoker.contract.errors import StartupError, short_repr
from stoker.contract.files import user_path


class ServerOptions(msgspec.Struct, kw_only=True):
    served_model_name: list[str]  # Replies and metrics use the first.
    host: str = "127.0.0.1"
    root_path: str = ""
    api_key: list[str] = []
    ssl_certfile: str | None = None
    ssl_keyfile: str | None = None
    ssl_ca_certs: str | None = None
    ssl_cert_reqs: int = 0
    allowed_origins: list[str] = msgspec.field(default_factory=lambda: ["*"])
    allowed_methods: list[str] = msgspec.field(default_factory=lambda: ["*"])
    allowed_headers: list[str] = msgspec.field(default_factory=lambda: ["*"])
    allow_credentials: bool = False
    trust_request_chat_template: bool = False
    enable_control_routes: bool = False
    enable_lora_routes: bool = False  # They are also on with the other control routes.
    allowed_control_folders: list[str] = []  # as real paths, once the options are made
    enable_auto_tool_choice: bool = True
    enable_force_include_usage: bool = False
    enable_log_requests: bool = False
    disable_log_stats: bool = False
    disable_uvicorn_access_log: bool = False
    uvicorn_log_level: str = "info"
    max_num_queued_reqs: int = 4096  # choices, running or waiting
    shutdown_timeout: float = 600  # seconds

    def __post_init__(self) -> None:
        self.root_path = ("/" + self.root_path.strip("/")).rstrip("/")
        # Browsers send an origin in lower case, and with no slash after it.
        self.allowed_origins = [
            origin.strip().rstrip("/").lower() for origin in self.allowed_origins
        ]
        self.api_key = [key.strip() for key in self.api_key]
        if not all(self.api_key):  # An unset shell variable must not leave the server open.
            raise StartupError("--api-key must not be empty")
        self.allowed_control_folders = [_real_folder(name) for name in self.allowed_control_folders]
        if self.max_num_queued_reqs < 1:
            raise StartupError("--max-num-queued-reqs must be at least 1")
        if not 0 <= self.shutdown_timeout <= 10**9:
            raise StartupError(f"--shutdown-timeout must be from 0 to {10**9} seconds")
        if self.ssl_certfile:
            self._check_certificates(self.ssl_certfile)
        elif self.ssl_keyfile or self.ssl_ca_certs or self.ssl_cert_reqs:
            raise StartupError("the other --ssl flags need --ssl-certfile")

    def _check_certificates(self, certificate: str) -> None:
        import ssl

        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        try:
            context.load_cert_chain(certificate, self.ssl_keyfile, password="")
            if self.ssl_ca_certs:
                context.load_verify_locations(self.ssl_ca_certs)
        except OSError as error:
            files = ", ".join(filter(None, [certificate, self.ssl_keyfile, self.ssl_ca_certs]))
            raise StartupError(
                f"--ssl-certfile and --ssl-keyfile need a PEM certificate and its unencrypted key "
                f"({files}): {error.strerror}"
            ) from None


def _real_folder(name: str) -> str:
    if not name.strip():  # An unset shell variable must not open the working directory.
        raise StartupError("--allowed-control-folders must not have an empty name")
    path = os.path.realpath(user_path(name))
    if Path(path).is_file():  # It need not exist, since a trainer may make it later.
        raise StartupError(f"--allowed-control-folders: {short_repr(name, 200)} is not a folder")
    return path
