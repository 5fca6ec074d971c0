"""The rules in CEL by which the API server admits one of Kubeflow's jobs, and a change to one."""

from collections.abc import Iterator

from gangflow.manifests.cel import NAME_LENGTH, Rule, fixed, last_index_digits, name_too_long, optional_text
from gangflow.manifests.kinds.training.model import Declaration


def rules(kind: Declaration) -> Iterator[Rule]:
    at = f"spec.{kind.role_map}"
    roles = f"self.spec.{kind.role_map}"
    service = f"{NAME_LENGTH} + size(role) + {last_index_digits(f'{roles}[role].?replicas.orValue(1)')} + 2"
    yield Rule("", f"{roles}.all(role, {service} <= 63)", name_too_long("a Service's name", "metadata.name"))
    flags = "(?i)" if kind.takes_any_case else ""
    pattern = f"{flags}^({'|'.join(kind.roles)})$"
    yield Rule(at, f"self.all(role, role.matches('{pattern}'))", f"the roles are {', '.join(kind.roles)}.")
    containers = f"{at}.*.template.spec.containers"
    message = f"none is named '{kind.container}'. Give the main one that name."
    yield Rule(containers, f"self.exists(it, it.name == '{kind.container}')", message)
    yield Rule(containers, f"self.all(it, {optional_text('it.image')} != '')", "each needs an image.")
    if "Master" in kind.roles and "Chief" not in kind.roles:
        yield Rule(at, "self[?'Master'].?replicas.orValue(1) == 1", "Master.replicas must be 1. Use Workers.")
    for field in ("runPolicy.managedBy", "runPolicy.schedulingPolicy.queue"):
        yield fixed("spec", field, optional_text(f"self.{field}"))
