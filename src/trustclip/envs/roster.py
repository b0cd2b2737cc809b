"""Who acts in an env, and what their policy is shown of it."""

from typing import Any, Self

from trustclip.envs.spaces.actions import ActionCodec
from trustclip.envs.spaces.observations import ObservationEncoder
from trustclip.envs.spaces.tree import Space
from trustclip.envs.stepping.arrays import StepArrays


class Roster:
    """One agent, who is shown the env as it is. An adapter whose envs have several extends this."""

    agents: tuple[str, ...]
    """Their names, if there may be several. Each has a row of its own in a driver's arrays."""
    state_size: int
    """How many numbers of the env's `state()` the critic is shown."""

    def __init__(self) -> None:
        self.agents, self.state_size = (), 0

    @property
    def rows_per_env(self) -> int:
        return len(self.agents) or 1

    def with_state_size(self, size: int) -> Self:
        """For a driver that is to read that much of the state, if the env has one."""
        return self

    def refuse_different_spaces(self) -> None:
        """For agents that are to share a policy."""

    def blank_arrays(
        self, n_rows: int, encoder: ObservationEncoder, codec: ActionCodec
    ) -> StepArrays:
        return StepArrays.blank(n_rows, encoder, codec)

    def name_of(self, row: int) -> str:
        """What an error calls that row."""
        return f"env {row}"

    def policy_space(self, space: Any) -> Space:
        """From the env's observation space to the policy's."""
        return space  # type: ignore[no-any-return]

    def mask_columns(self, encoder: ObservationEncoder, codec: ActionCodec) -> list[int]:
        """Where an encoded observation holds the action mask, if it does."""
        return encoder.mask_columns(codec.mask_size)

    def as_seen(self, observation: Any, action_mask: Any, agent: Any) -> tuple[Any, Any]:
        """What a user passes for one agent, as a value of `policy_space` and a mask."""
        return observation, action_mask

    def batch_as_seen(self, observations: Any, action_masks: Any, agents: Any) -> tuple[Any, Any]:
        return observations, action_masks

    def stored(self) -> dict[str, Any] | None:
        """What a checkpoint holds of this."""
        return None


ONE_AGENT = Roster()
