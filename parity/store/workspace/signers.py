"""Who may sign: `specs/signers`, in OpenSSH's allowed-signers format, and the policy beside it."""

import base64
import hashlib
import re
from dataclasses import dataclass
from datetime import UTC, datetime

from parity.errors import BadInput
from parity.store.host.files import decode_text
from parity.store.records.codec import convert, parse_toml
from parity.store.records.review import Policy
from parity.store.workspace.tree import Tree

SIGNERS = "specs/signers"
POLICY = "specs/policy.toml"
NAMESPACE = "parity"
_KEY = r"(?P<kind>(?:ssh|ecdsa|sk)-[\w@.-]+)\s+(?P<key>[A-Za-z0-9+/]+=*)(?:\s.*)?"
_LINE = re.compile(rf'(?P<names>"[^"]*"|\S+)\s+(?:(?P<options>(?:"[^"]*"|[^\s"])+)\s+)??{_KEY}')


@dataclass(frozen=True, slots=True)
class Signer:
    name: str
    kind: str
    key: str
    """The public key in canonical base64."""
    options: str = ""

    @property
    def line(self) -> str:
        return " ".join(filter(None, (self.name, self.options, self.kind, self.key)))

    @property
    def fingerprint(self) -> str:
        return "SHA256:" + base64.b64encode(hashlib.sha256(base64.b64decode(self.key)).digest()).decode().rstrip("=")

    @property
    def active(self) -> bool:
        """Whether the key may sign today. A retired key stays listed, so that what it signed still verifies."""
        options = dict(re.findall(r'([a-z-]+)="?((?<=")[^"]*|[^,"]*)', self.options.lower()))
        now = datetime.now(UTC).strftime("%Y%m%d%H%M%S")
        after, before = (options.get(f"valid-{end}", "").rstrip("z") for end in ("after", "before"))
        allowed = {NAMESPACE, "*"} & set(options.get("namespaces", "*").split(","))
        return bool(allowed) and now >= after and not (before and now >= before)


def check_signer_name(name: str, where: str) -> str:
    if not re.fullmatch(r'[^\s*?!,"#]+', name) or not name.isprintable():
        raise BadInput(f"{where}: '{name}' cannot name a signer. Give one person, with no wildcard, comma or space.")
    return name


def parse_signers(text: str, where: str = SIGNERS) -> list[Signer]:
    signers = []
    for number, line in enumerate(text.split("\n"), 1):
        if not line.strip() or line.lstrip().startswith("#"):
            continue
        place = f"{where}, line {number}"
        if not (match := _LINE.fullmatch(line.strip())):
            raise BadInput(f"{place}: expected a name and an SSH public key. `parity signer add` writes such a line.")
        if "cert-authority" in (match["options"] or "").lower():
            raise BadInput(f"{place}: a certificate authority could sign as anybody. List each person's own key.")
        key = _canonical(match, place)
        names = match["names"].strip('"').split(",")
        signers += [
            Signer(check_signer_name(name, place), match["kind"], key, match["options"] or "") for name in names
        ]
    return signers


def parse_public_key(name: str, data: bytes, where: str) -> Signer:
    text = decode_text(data, where).strip()
    if "PRIVATE KEY" in text:
        raise BadInput(f"{where} is a private key, which must never be committed. Give the .pub file.")
    if not (match := re.fullmatch(_KEY, text)):
        raise BadInput(f"{where} is not one SSH public key.")
    return Signer(check_signer_name(name, "signer"), match["kind"], _canonical(match, where))


def _canonical(match: re.Match[str], where: str) -> str:
    try:
        blob = base64.b64decode(match["key"], validate=True)
    except ValueError:
        blob = b""
    if not blob[4:].startswith(match["kind"].encode()) or len(blob) < 48:
        raise BadInput(f"{where}: the public key is cut short or damaged.")
    return base64.b64encode(blob).decode()


def read_signers(tree: Tree) -> list[Signer]:
    if not tree.has(SIGNERS):
        return []
    return parse_signers(decode_text(tree.read(SIGNERS), tree.label(SIGNERS)), tree.label(SIGNERS))


def read_policy(tree: Tree) -> Policy:
    if not tree.has(POLICY):
        return Policy()
    return convert(parse_toml(tree.read(POLICY), tree.label(POLICY)), Policy, tree.label(POLICY))
