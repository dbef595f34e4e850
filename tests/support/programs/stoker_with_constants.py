"""Runs `stoker` with some of its modules' constants changed, such as deadlines and budgets.

The first argument is JSON, `{module: {constant: value}}`. The rest are those of `stoker`.
"""

import importlib
import json
import sys

if __name__ == "__main__":
    for module_name, constants in json.loads(sys.argv[1]).items():
        module = importlib.import_module(module_name)
        for name, value in constants.items():
            assert hasattr(module, name), f"{module_name} has no {name}"
            setattr(module, name, value)

    from stoker.__main__ import main

    sys.exit(main(sys.argv[2:]))
