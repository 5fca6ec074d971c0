"""A kind's CustomResourceDefinition: the schema, the rules in CEL and the columns that the kind declares."""

from gangflow.kube.objects import Object
from gangflow.manifests.kind import CustomResource
from gangflow.manifests.operator.scope import LABELS, full_name, served_as
from gangflow.manifests.schema import Schema, record, unset_values


def definition(kind: CustomResource) -> Object:
    resource = served_as(kind)
    version = {
        "name": resource.version,
        "served": True,
        "storage": True,
        "subresources": kind.subresources(),
        "additionalPrinterColumns": [{"name": it.name, "type": it.type, "jsonPath": it.path} for it in kind.columns],
        "schema": {"openAPIV3Schema": _schema(kind)},
    }
    names = {"kind": kind.name, "plural": kind.plural}
    scope = "Namespaced" if kind.is_namespaced else "Cluster"
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": full_name(kind), "labels": LABELS},
        "spec": {"group": resource.group, "names": names, "scope": scope, "versions": [version]},
    }


def _schema(kind: CustomResource) -> Schema:
    name = {key: kind.name_schema[key] for key in ("type", "pattern", "maxLength")}
    root = _served(record(kind.schema["properties"], "spec"))
    root["properties"]["metadata"] = record({"name": name})  # a CRD may restrict no more of it
    for rule in kind.admission_rules():
        place = root
        for key in filter(None, rule.at.split(".")):
            place = _field(place, key)
        place.setdefault("x-kubernetes-validations", []).append({"rule": rule.holds, "message": rule.message})
    return root


def _field(schema: Schema, key: str) -> Schema:
    each = schema.get("items") or schema.get("additionalProperties", {})
    found: Schema = each if key == "*" else schema["properties"][key]
    return found


def _served(schema: Schema) -> Schema:
    """Return the schema as the API server takes it: with no fallbacks, and with room for the `unset_values`.

    It is a deep copy, since the declarations share parts and a rule belongs to one place only.
    """
    copy = {key: value for key, value in schema.items() if key != "fallback"}
    for key in copy.keys() & {"items", "additionalProperties"}:
        copy[key] = _served(copy[key])
    if "properties" in copy:
        copy["properties"] = {name: _served(field) for name, field in copy["properties"].items()}
    for name, zero in unset_values(schema).items():
        field = copy["properties"][name]
        if "enum" in field:
            field["enum"] = list(dict.fromkeys([*field["enum"], zero]))
        if "pattern" in field:
            field["pattern"] += "|^$"
        if "minimum" in field:
            field["minimum"] = zero
    return copy
