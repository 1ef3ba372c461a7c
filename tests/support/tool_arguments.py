"""Models for a tool's arguments. pydantic writes their schema, and is an independent check of what a grammar forces."""

from pydantic import BaseModel, ConfigDict, Field


class Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)


class Point(Strict):
    x: int = Field(ge=0, le=9)
