"""Finds what may be a credential in a command, an option or a manifest, and masks it before it is stored.

A text is masked for the name that it is given under, for its place in a URL, for its shape, or because it is the value
of a secret variable. In doubt it is masked, since that costs only a question when the run is started again.
"""

import copy
import itertools
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from gangflow.core.records import MASK, LaunchRecord, Masked

Path = list[str | int]
_ALWAYS = ("password", "passwd", "passphrase", "secret", "apikey", "credential", "authorization", "webhook")
_AT_THE_END = ("token", "key", "pass", "pwd", "pw", "auth", "cookie", "pat", "sig", "signature", "dsn")
_ONLY_ABOUT_ONE = ("file", "path", "dir", "name", "names", "env", "ref", "type", "secrets", "dim", "size")
# In training, a token is more often a piece of text, and a key a field's name.
_HARMLESS_BEFORE = """bos eos pad unk sep cls mask start end stop special per max text label input output target
source prompt answer image audio data column field json metric monitor sort group cache index topology n num d dim first
last placeholder initializer class checkpoint ckpt dict obs reward split caption dataset feature loss"""
_NO_SECRET = (
    r"(?i:true|false|none|null)|\d{1,3}|\d\.\d{1,3}|<\|?[a-z_/-]+\|?>"  # the last is a token of a vocabulary
    r"|\$[{(]?[A-Z_][A-Z0-9_]*[})]?|\$\{(oc\.env:)?[\w.]+\}"  # a variable that is yet to be read, also by Hydra
    r"|(~|\.\.?)/[\w./-]+|/[\w./-]+\.(json|pem|key|txt|ya?ml)"  # a file that holds the credential
)
_NAME = r"""(?<![\w.-])([\w.-]+)(\\?["']?\s*[=:]\s*|\s+)"""
_VALUE = r"""(?:(?:Bearer|Basic|Token) +)?(?:\\?"((?:\\[^"]|\\"(?![,}\s]|$)|[^"\\])*)|'([^']*)|([^\s"';&|]+))"""
_URL_LOGIN = r"://(?:[^/\s:@]*:([^/\s]+)|([^/\s:@]{16,}))@"
_URL_QUERY = r"""https?://[^\s?"']{1,2000}\?([^\s"']+)"""
_PLAIN_QUERY = r"(download|raw|dl)=(true|1)"
_TOKEN = (
    r"(?<![A-Za-z0-9])(?:(?:hf_|gh[pousr]_|[rs]k_live_|npm_|dapi|AKIA|ASIA)[A-Za-z0-9]{16,}"
    r"|(?:github_pat_|glpat-|pypi-Ag|xox[a-z]-|sk-|AIza|ya29\.|wandb_v1_|nvapi-)[\w-]{20,}|eyJ[\w-]{10,}\.[\w.-]+)"
    r"|(?<=hooks\.slack\.com/)[\w/-]+|(?<=Bearer )[\w.~+/=-]{8,}|-----BEGIN [A-Z0-9 ]*PRIVATE KEY(?s:.*)"
)
_PIECE = r"""[^\s"'=,;:]+"""
_NAMES_A_HASH = r"(?i)(rev|revision|commit|sha\d*|hash|digest|md5|checksum|checkout|ref|version|id|image)$"
_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")  # compiled here, or every task would for its artifacts' names
_SHORTEST_SECRET = 4  # characters
_SHORTEST_VARIABLE = 8  # a shorter value, such as a seed, may well be an argument too
_MIXED = 0.4  # the share of a random text's characters that are of another class than the one before
_IN_WORDS = 0.5  # the share of a name's characters that are in words, as in MobileNetV3Large


class _Span(NamedTuple):
    start: int
    end: int
    label: str  # with {} for the text's own label
    variable: str | None = None


def names_a_credential(name: str) -> bool:
    """Return whether an option, a variable or a key of that name may hold a credential."""
    words = [word.lower() for word in _WORD.findall(name)]
    if not words or words[-1] in _ONLY_ABOUT_ONE:
        return False
    if any(word in "".join(words) for word in _ALWAYS):
        return True
    if words[-1] in ("token", "key"):
        return len(words) == 1 or words[-2] not in _HARMLESS_BEFORE.split()
    return words[-1] != "ntoken" and (words[-1] in _AT_THE_END or words[-1].endswith(("token", "accesskey")))


def may_be_a_credential(name: str, value: object) -> bool:
    """Return whether a value under that name may be a credential, which None and a boolean cannot."""
    return names_a_credential(name) and value is not None and not isinstance(value, bool)


def secret_values(secrets: Mapping[str, str], env: Mapping[str, str], inherited: Mapping[str, str]) -> dict[str, str]:
    """Return, by name, the variables whose values are masked wherever they occur.

    `secrets` and `env` are those of --secret and --env, and `inherited` is the launcher's environment.
    """
    chosen = {name: value for name, value in inherited.items() if names_a_credential(name)} | dict(env)
    found = {
        name: value
        for name, value in chosen.items()
        if len(value) >= _SHORTEST_VARIABLE and (name in env or not value.startswith("/"))
    }
    return found | {name: value for name, value in secrets.items() if len(value) >= _SHORTEST_SECRET}


class Masker:
    """Masks the parts of one record, and notes each place in `masked`."""

    def __init__(self, variables: Mapping[str, str]) -> None:
        """`variables` is from `secret_values`."""
        self._variables = variables
        self.masked: list[Masked] = []

    def whole(self, path: Path, label: str, variable: str | None = None, prefix: str = "") -> str:
        """Return the mask for a text that is not stored, but for its `prefix`."""
        self.masked.append({"path": path, "offset": len(prefix), "label": label, "variable": variable})
        return prefix + MASK

    def command(self, words: Sequence[str], path: Path) -> list[str]:
        """Return a command, or its arguments, with masks."""
        masked = []
        for number, (before, word) in enumerate(itertools.pairwise(["", *words])):
            name = before if re.fullmatch(r"-[\w.-]+", before) and not word.startswith("--") else ""
            assigned = re.match(r"[+~]*([\w.-]+)=", word)
            is_shell_line = re.fullmatch(r"-[a-z]*c", before)
            if assigned and not is_shell_line and not names_a_credential(name):
                masked.append(self.text(word, [*path, number], assigned[1], assigned[1], assigned.end()))
            else:
                masked.append(self.text(word, [*path, number], name or f"argument {number}", name))
        return masked

    def tree(self, value: Any, path: Path, label: str, name: str = "") -> Any:
        """Return JSON with masks. It knows Kubernetes' lists of variables and of arguments."""
        if isinstance(value, str):
            return self.text(value, path, label, name)
        if isinstance(value, list) and name in ("command", "args") and all(isinstance(it, str) for it in value):
            return self.command(value, path)
        if isinstance(value, list):
            return [self.tree(item, [*path, number], label, name) for number, item in enumerate(value)]
        if not isinstance(value, dict):
            return value
        masked = {}
        for key, item in value.items():
            named = str(value.get("name", key)) if key == "value" else key
            is_selector = key == "key"  # of a label or of a Secret
            masked[key] = self.tree(item, [*path, key], f"{named} in {path[0]}", "" if is_selector else named)
        return masked

    def text(self, text: str, path: Path, label: str, name: str = "", start: int = 0) -> str:
        """Return a text with masks. `name` is that of its option, whose value begins at `start`."""
        spans = list(self._known(text))
        if names_a_credential(name) and _may_be_secret(text[start:]):
            spans.append(_Span(start, len(text), "{}"))
        spans += [*_named(text), *_in_urls(text), *_by_shape(text, name)]
        masked = ""
        end = 0
        for span in _joined(spans):
            masked += text[end : span.start]
            masked = self.whole(path, span.label.replace("{}", label), span.variable, masked)
            end = span.end
        return masked + text[end:]

    def _known(self, text: str) -> Iterator[_Span]:
        for name, value in self._variables.items():
            at = text.find(value)
            while at >= 0:
                yield _Span(at, at + len(value), f"${name} in {{}}", name)
                at = text.find(value, at + len(value))


def hidden(text: str) -> str:
    """Return a text with masks, where their places need not be noted."""
    return Masker({}).text(text, [], "")


def filled(record: LaunchRecord, answer: Callable[[Masked], str]) -> LaunchRecord:
    """Return a copy of the record with no masks. `answer` gives the text of each, and is called in their order."""
    whole = copy.deepcopy(record)
    answers = [(place, answer(place)) for place in record["masked"]]
    for place, text in reversed(answers):  # so that the earlier offsets in a text stay true
        holder: Any = whole
        for key in place["path"][:-1]:
            holder = holder[key]
        last = place["path"][-1]
        holder[last] = holder[last][: place["offset"]] + text + holder[last][place["offset"] + len(MASK) :]
    whole["masked"] = []
    return whole


def _may_be_secret(value: str) -> bool:
    return bool(value) and not re.fullmatch(_NO_SECRET, value)


def _named(text: str) -> Iterator[_Span]:
    """Find the values in a shell's line, in JSON or in a header that follow a credential's name."""
    for match in re.finditer(_NAME, text):
        name, separator = match.groups()
        is_option = name.startswith("-") and not text.startswith("--", match.end())
        is_selector = name == "key" and ":" in separator  # as in a toleration
        if not (separator.strip() or is_option) or is_selector or not names_a_credential(name):
            continue
        value = re.compile(_VALUE).match(text, match.end())
        if value and value.lastindex and _may_be_secret(value[value.lastindex]):
            yield _Span(*value.span(value.lastindex), name)


def _in_urls(text: str) -> Iterator[_Span]:
    if "://" not in text:
        return
    for match in re.finditer(_URL_LOGIN, text):
        if match.lastindex and _may_be_secret(match[match.lastindex]):
            yield _Span(*match.span(match.lastindex), "the password in {}")
    for match in re.finditer(_URL_QUERY, text):  # a signed URL's is a credential
        if not re.fullmatch(_PLAIN_QUERY, match[1]):
            yield _Span(*match.span(1), "the URL's query in {}")


def _by_shape(text: str, name: str) -> Iterator[_Span]:
    """Find the tokens of well-known services, and texts that look random."""
    if not re.search(r"[\w+/-]{16}", text):  # which spares most commands the compiling of these patterns
        return
    for match in re.finditer(_TOKEN, text):
        yield _Span(*match.span(), "the token in {}")
    for match in re.finditer(_PIECE, text):
        if _looks_random(match[0]) and not re.search(_NAMES_A_HASH, name):
            yield _Span(*match.span(), "the token in {}")
        has_tag = text.startswith(":", match.end()) and name.lower().endswith("image")
        name = name if has_tag else match[0]


def _looks_random(piece: str) -> bool:
    if re.fullmatch(r"[0-9a-f]{32,}", piece):
        return not piece.isdecimal()
    if not re.fullmatch(r"[\w+/-]{20,}", piece, re.ASCII) or piece.count("/") > 4:
        return False
    longest = max(re.split(r"[_+/-]", piece), key=len)
    classes = [(letter.isupper(), letter.islower()) for letter in longest]
    changes = sum(one != other for one, other in itertools.pairwise(classes))
    has_both_cases = longest not in (longest.lower(), longest.upper())
    if len(longest) < 14 or not has_both_cases or changes < _MIXED * len(longest):
        return False
    words = re.findall(r"[A-Z][hlr]?[aeiou][a-z]+", longest)
    return len(words) < 2 or len("".join(words)) < _IN_WORDS * len(longest)


def _joined(spans: Sequence[_Span]) -> list[_Span]:
    """Return the spans in order, with those that overlap made one. Of equal ones, the first keeps its label."""
    joined: list[_Span] = []
    for span in sorted(spans, key=lambda span: (span.start, -span.end)):
        if not joined or span.start >= joined[-1].end:
            joined.append(span)
        elif span.end > joined[-1].end:
            joined[-1] = joined[-1]._replace(end=span.end, variable=None)
    return joined
