"""Run the code that a workbook keeps out of sight.

Only JupyterLab and Colab can fold a code cell, so a workbook encodes one that would give an answer
away, and puts the readable code in a folded Markdown cell below it.
"""

import ast
import base64
from typing import Any


def run_folded(names: dict[str, Any], encoded: str) -> object:
    """Run the base64 code `encoded` as a cell would, with the page's variables `names`.

    It returns the value of the last line, if that is an expression.
    """
    from IPython.core.inputtransformer2 import TransformerManager  # slow, except in a kernel

    source = TransformerManager().transform_cell(base64.b64decode(encoded).decode())
    statements = ast.parse(source).body
    last: ast.expr = ast.Constant(None, lineno=1, col_offset=0)
    if statements and isinstance(ending := statements[-1], ast.Expr):
        last = ending.value
        statements.pop()
    exec(compile(ast.Module(statements, []), "<folded code>", "exec"), names)
    return eval(compile(ast.Expression(last), "<folded code>", "eval"), names)
