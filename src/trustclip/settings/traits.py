"""What a setting can say of itself, in its field. `PPOConfig.names_with` looks them up."""

import enum


class Trait(enum.Flag):
    """A setting with neither `STEERABLE` nor `NEW_ON_RESUME` is fixed for the whole of a run."""

    NONE = 0
    STEERABLE = enum.auto()
    """Each update reads it anew, and it sizes no array. A callback or `resume` can change it."""
    NEW_ON_RESUME = enum.auto()
    """It is read when a run opens, and its checkpoint suits any value. `resume` can change it."""
    SHAPES_WEIGHTS = enum.auto()
    """Trained weights only make sense with the value that they were trained for."""
    FIRST_WEIGHTS = enum.auto()
    """It only draws the first weights, so trained ones cannot follow another value."""
    SCHEDULED = enum.auto()
    """It may be `lin_X`, or a function of the share of the run that remains."""
    SCORES = enum.auto()
    """A run's closing score depends on it, though it is no setting of the agent."""
    STARTS = enum.auto()
    """It names what a run's first weights come from."""
    NEEDS_LSTM = enum.auto()
    NEEDS_GAME = enum.auto()
    WHOLE_GAME = enum.auto()
    """All of a game's groups share it, so none can have a value of its own."""
    LIST = enum.auto()
    """Its flag takes several words, each read as YAML."""
    NAMES = enum.auto()
    """Its flag takes several words, each kept as text."""
    NO_FLAG = enum.auto()
    """The command line gives it in another way."""

    MID_RUN = STEERABLE | NEW_ON_RESUME
