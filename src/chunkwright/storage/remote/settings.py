"""`storage_options` in obstore's terms. fsspec's names for the common settings work too."""

import base64
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import unquote

from chunkwright.errors import OptionError
from chunkwright.model.messages import suggestion
from chunkwright.storage.locations import Url

_CLIENT_NAMES = """
    allow_http allow_invalid_certificates connect_timeout default_content_type default_headers
    http1_only http2_keep_alive_interval http2_keep_alive_timeout http2_keep_alive_while_idle
    http2_only pool_idle_timeout pool_max_idle_per_host proxy_ca_certificate proxy_excludes
    proxy_url randomize_addresses read_timeout root_certificate timeout user_agent
""".split()  # noqa: SIM905
_STORE_NAMES = {
    "s3": """
        access_key_id checksum_algorithm conditional_put copy_if_not_exists disable_bulk_delete
        disable_tagging endpoint profile region request_payer s3_express secret_access_key
        server_side_encryption session_token skip_signature sse_bucket_key_enabled
        sse_customer_key_base64 sse_kms_key_id unsigned_payload virtual_hosted_style_request
    """.split(),  # noqa: SIM905
    "gs": """
        application_credentials base_url bearer_token service_account service_account_key
        skip_signature
    """.split(),  # noqa: SIM905
    "az": """
        account_key account_name authority_host client_id client_secret disable_tagging endpoint
        federated_token_file msi_endpoint msi_resource_id object_id sas_key skip_signature
        tenant_id token use_azure_cli use_emulator use_fabric_endpoint
    """.split(),  # noqa: SIM905
}
_PREFIXES = {"aws_": "s3", "google_": "gs", "azure_storage_": "az", "azure_": "az"}
_SYNONYMS = {
    "anon": "skip_signature",
    "anonymous": "skip_signature",
    "endpoint_url": "endpoint",
    "key": "access_key_id",
    "region_name": "region",
    "requester_pays": "request_payer",
    "sas_token": "sas_key",
    "secret": "secret_access_key",
}
_OWN_SYNONYMS = {
    "s3": {"token": "session_token", "default_region": "region"},
    "gs": {"endpoint": "base_url", "token": "bearer_token"},
    "az": {"access_key": "account_key"},
}
_SECRET_NAME = re.compile("key|secret|token|proxy_url")


@dataclass(frozen=True, repr=False)
class Settings:
    """What a user has said about how to reach one URL."""

    store: dict[str, Any] = field(default_factory=dict)
    """The service's own settings: keys, region, endpoint."""
    client: dict[str, Any] = field(default_factory=dict)
    """obstore's `client_options`."""
    extras: dict[str, Any] = field(default_factory=dict)
    """obstore's `retry_config` and `credential_provider`."""

    def secrets(self) -> list[str]:
        values = [v for k, v in (self.store | self.client).items() if _SECRET_NAME.search(k)]
        values += self.client.get("default_headers", {}).values()
        return [value for value in values if isinstance(value, str)]


def settings_of(url: Url) -> Settings:
    """Sort a URL's options. Those that belong to another service are for a job's other URLs."""
    settings, headers = Settings(), dict[str, Any]()
    own = _STORE_NAMES.get(url.scheme, [])
    known = {*_CLIENT_NAMES, *_SYNONYMS, "headers"}.union(*_STORE_NAMES.values())
    for given, value in _flattened(url.options):
        prefix = next((each for each in _PREFIXES if given.startswith(each)), "")
        if value is None or (prefix and _PREFIXES[prefix] != url.scheme):
            continue
        name = given.removeprefix(prefix)
        name = _SYNONYMS.get(name, name)
        name = _OWN_SYNONYMS.get(url.scheme, {}).get(name, name)
        if name == "bearer_token" and value == "anon":  # As gcsfs says it.
            name, value = "skip_signature", True
        if name in ("headers", "default_headers"):
            if not isinstance(value, Mapping):
                raise OptionError(f"the storage option {given!r} must be a dict of headers.")
            headers.update(value if url.is_web or name == "default_headers" else {})
        elif name == "retry_config" or (name == "credential_provider" and own):
            settings.extras[name] = value
        elif name in _CLIENT_NAMES:
            is_seconds = name.endswith("timeout") and isinstance(value, int | float)
            settings.client[name] = f"{round(value * 1000)}ms" if is_seconds else value
        elif name in own:
            settings.store[name] = value.strip() if isinstance(value, str) else value
        elif name not in known and name != "credential_provider":
            names = sorted({*own, *_CLIENT_NAMES, "headers"})
            raise OptionError(
                f"there is no storage option {given!r}. {suggestion(given, names, 'options')}"
            )
    if url.login:
        user, _, password = map(unquote, url.login.partition(":"))
        login = base64.b64encode(f"{user}:{password}".encode()).decode()
        headers.setdefault("Authorization", f"Basic {login}")
    if headers:
        settings.client["default_headers"] = headers
    if url.scheme == "az" and url.query:
        settings.store["sas_key"] = url.query
    return settings


def is_true(value: object) -> bool:
    return str(value).lower() in ("1", "true", "yes", "on")


def _flattened(options: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    for name, value in options.items():
        if name in ("config", "client_options", "client_kwargs") and isinstance(value, Mapping):
            yield from _flattened(value)
        else:
            yield str(name).lower().replace("-", "_"), value
