"""The day that a chat template sees when it asks for today's."""

import json
from datetime import date, datetime
from functools import lru_cache
from typing import Any

_FUNCTION = "strftime_now"
_DIRECTIVES = [*"aAbBcCdDeFgGhHIjmMpRsSTuUVwWxXyYzZf", *(f"-{letter}" for letter in "dHIjmMS")]


def template_date(tokenizer: Any | None, day: str | None) -> str | None:
    """`day`, or else today. `None` if the template writes no date, so that its tokens outlast the day."""
    if _FUNCTION not in str(getattr(tokenizer, "chat_template", None)):
        return None
    return day or date.today().isoformat()


@lru_cache(16)
def dated(source: str, day: str) -> str:
    """transformers lets no function reach a template, so a macro takes the place of its own."""
    if _FUNCTION not in source:
        return source
    midnight = datetime.fromisoformat(day)
    filters = "".join(f"|replace('%{code}', {json.dumps(midnight.strftime(f'%{code}'))})" for code in _DIRECTIVES)
    body = "{% for part in format.split('%%') %}{{ '%' if not loop.first }}{{ part" + filters + " }}{% endfor %}"
    return f"{{% macro {_FUNCTION}(format) %}}{body}{{% endmacro %}}\n{source}"
