"""Files saved by any earlier gq must go on opening, and give the same bits.

Run this module to pin new operators and fields. It never changes what is already pinned.
"""

import dataclasses
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import gq
from gq.formats.native.container import VERSION
from gq.formats.native.values import RECORDS, field_types
from gq.ir import Op

SAVED = Path(__file__).with_name("saved")
PINNED = SAVED / "operators.json"
REQUIRED = "required"


def built_in_operators():
    return {name: cls for name, cls in Op.registry.items() if cls.__module__.startswith("gq.")}


def current_schema():
    """The default of each field, for every operator and record."""
    records = {f"<{kind}>": cls for kind, cls in RECORDS.items()}
    return {
        name: {
            field.name: REQUIRED if field.default is dataclasses.MISSING else repr(field.default)
            for field in dataclasses.fields(cls)
            if field.name in field_types(cls)
        }
        for name, cls in sorted((built_in_operators() | records).items())
    }


def test_operators_keep_their_names_fields_and_defaults():
    current, pinned = current_schema(), json.loads(PINNED.read_text())
    changed = [name for name in current | pinned if current.get(name) != pinned.get(name)]
    assert not changed, __doc__


def test_every_operator_is_known_to_a_process_that_only_loads():
    script = "import gq.formats, gq.ir; print(*gq.ir.Op.registry)"
    known = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert set(built_in_operators()) <= set(known)


@pytest.mark.parametrize("device", ["reference", "cpu"])
@pytest.mark.parametrize("version", range(1, VERSION + 1))
def test_a_file_of_each_version_gives_its_bits(version, device):
    engine = gq.build(gq.load(SAVED / f"version_{version}.gq"), device)
    with np.load(SAVED / f"version_{version}.npz") as arrays:
        for name, output in engine.run({name: arrays[name] for name in engine.inputs}).items():
            np.testing.assert_array_equal(output, arrays[name], strict=True)


def pin_additions():
    pinned = json.loads(PINNED.read_text())
    for name, fields in current_schema().items():
        known = pinned.setdefault(name, fields)
        for field in fields.keys() - known.keys():
            assert fields[field] != REQUIRED, f"older files lack {name}.{field}; give it a default"
            known[field] = fields[field]
    lines = (f" {json.dumps(name)}: {json.dumps(pinned[name])}" for name in sorted(pinned))
    PINNED.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    pin_additions()
