"""A flow as its command line has given it. It is the `obj` of each command on a flow."""

import json
import os
from collections.abc import Container, Mapping
from typing import Any

import click
from click.core import ParameterSource

from gangflow.cli.inputs import InputOption
from gangflow.exception import GangflowError
from gangflow.flow.config import Config, ConfigValue
from gangflow.flow.current import current
from gangflow.flow.flowspec import FlowSpec
from gangflow.runner.code import copies
from gangflow.runner.flow import FlowOptions, FlowRun, LoadedFlow, RunOptions
from gangflow.store.runs import RunRecords


class Invocation(LoadedFlow):
    """A loaded flow whose parameters are options."""

    def __init__(self, given: Mapping[str, Any], flow: type[FlowSpec], path: str) -> None:
        """`given` holds the options before the command."""
        options = FlowOptions(**{name: given[name] for name in FlowOptions._fields})
        super().__init__(flow, path, options, click.echo)
        self.given = given
        self._repeated = self.find_origin(given["rerun_of"]) if given.get("rerun_of") else None
        self._kept = self.keep_inputs(self._repeated, self._repeated.run()) if self._repeated else {}

    def options(self) -> list[InputOption]:
        """Return an option for each Parameter and IncludeFile."""
        vars(current).update(self.project(), flow_name=self.name)  # their defaults and types may read it
        options = [
            InputOption(attribute, item, self.configs)
            for attribute, item in self.inputs.items()
            if not isinstance(item, Config)
        ]
        for option in options:
            if option.attribute in self._kept:
                option.required = False
        return options

    def keep_repeated_inputs(self, flow_run: FlowRun, context: click.Context) -> None:
        """For `gangflow rerun`, give the run those inputs of the earlier one that were not typed anew."""
        if self._repeated:
            sources = {it.attribute: context.get_parameter_source(str(it.name)) for it in self.options()}
            kept = {
                name: ref for name, ref in self._kept.items() if sources.get(name) is not ParameterSource.COMMANDLINE
            }
            flow_run.repeat(self._repeated, kept)

    def run_options(self, given: Mapping[str, Any], is_unattended: bool = False) -> RunOptions:
        """Translate the options of a command that makes runs."""

        def parameters(known: Container[str]) -> dict[str, Any]:
            context = self.launch_context(ConfigValue(self.configs))
            return {
                option.attribute: option.value(given.get(str(option.name)), context)
                for option in self.options()
                if option.attribute not in known
            }

        return RunOptions(
            parameters=parameters,
            decospecs=given["decospecs"],
            tags=given["tags"],
            namespace=given["user_namespace"],
            max_workers=given["max_workers"],
            max_splits=given["max_num_splits"],
            local=bool(given.get("local")),
            is_unattended=is_unattended,
            hold=given.get("hold_seconds") or 0,
        )


def check_run_id_file(options: Mapping[str, Any]) -> None:
    file = options.get("run_id_file")
    if file and not os.access(os.path.dirname(file) or ".", os.W_OK):
        raise GangflowError(f"--run-id-file {file} cannot be written. Create its folder first.")


def announce(records: RunRecords, invocation: Invocation, options: Mapping[str, Any]) -> None:
    """Write the files that tell whoever has started this command which run it made. Keep the run's folder."""
    copies.keep()
    attributes = json.dumps({"flow": records.flow, "run": records.id, "store": invocation.store})
    for option, text in (("run_id_file", records.id), ("runner_attribute_file", f"{attributes}\n")):
        if options.get(option):
            with open(options[option], "w") as file:
                file.write(text)
