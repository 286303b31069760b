"""The kinds of value that a config's keys take. A number or a switch may be written as text."""

from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from plait.layout import MAX_RANKS


def _number(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("input should be a number")
    try:
        return float(value) if isinstance(value, str) else value  # so that "1e3" is a whole number
    except ValueError:
        raise ValueError("input should be a number, such as 4, 0.5 or 1e-4") from None


Integer = Annotated[int, Field(ge=-(2**53), le=2**53), BeforeValidator(_number)]
Whole = Annotated[int, Field(ge=0, le=2**53), BeforeValidator(_number)]
Count = Annotated[int, Field(ge=1, le=2**53), BeforeValidator(_number)]
Ranks = Annotated[int, Field(ge=1, le=MAX_RANKS), BeforeValidator(_number)]
RanksOrNone = Annotated[int, Field(ge=-1, le=MAX_RANKS), BeforeValidator(_number)]
"""Where 0 or -1 means that the number is left open."""
ZeroStage = Annotated[int, Field(ge=0, le=3), BeforeValidator(_number)]
Amount = Annotated[float, Field(ge=0, allow_inf_nan=False), BeforeValidator(_number)]
Fraction = Annotated[float, Field(ge=0, lt=1), BeforeValidator(_number)]
Betas = Annotated[list[Fraction], Field(min_length=2, max_length=2)]
