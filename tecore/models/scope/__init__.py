"""The calls that a family's function is written with."""

from tecore.models.scope.attention import AttentionCalls
from tecore.models.scope.experts import ExpertCalls
from tecore.models.scope.recurrent import RecurrentCalls


class Scope(AttentionCalls, ExpertCalls, RecurrentCalls):
    """A model, or a module in it. The names that its calls take are relative to it."""
