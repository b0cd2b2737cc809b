"""A teacher says what it would have done at each step of a student's rollout."""

from collections.abc import Sequence

import numpy as np

from trustclip.backends.tensors import Array
from trustclip.envs.checks import shown
from trustclip.envs.spaces.tree import same_layout
from trustclip.envs.stepping.batch import Observed
from trustclip.errors import UsageError
from trustclip.policies.base import Policy
from trustclip.policies.player import Player
from trustclip.ppo.rollout import Rollout


class Teacher:
    """It reads its entries from the rollout, where the student's actor or critic has left them."""

    def __init__(self, policy: Policy, student: Policy) -> None:
        self._policy = policy = policy.with_room(student.training_encoder.room)
        self._student = student
        paths, students = ([leaf.path for leaf in x.codec.leaves] for x in (policy, student))
        if paths != students or not same_layout(policy.codec.space, student.codec.space, "action"):
            raise UsageError(
                f"the teacher's action space is {policy.codec.space}, but the student's is "
                f"{student.codec.space}"
            )
        found = student.training_encoder
        known = {leaf.path: leaf for leaf in found.leaves}
        for leaf in policy.encoder.leaves:
            name = shown(policy.name_of(leaf))
            if leaf.path not in known:
                raise UsageError(
                    f"the teacher reads {name}, which neither of the student's networks does: "
                    "train both on one observation space, and have that entry in critic_keys"
                )
            here = known[leaf.path]
            if here.size != leaf.size or not same_layout(here.space, leaf.space, "observation"):
                raise UsageError(
                    f"the teacher reads {name} as {leaf.size} entries of {leaf.space}, but here it "
                    f"is {here.size} of {here.space}"
                )
        columns = dict(zip([leaf.path for leaf in found.leaves], found.columns, strict=True))
        self._inputs = np.hstack([np.r_[columns[leaf.path]] for leaf in policy.encoder.leaves])
        self._player: Player | None = None

    def label(self, rollout: Rollout, past: Sequence[Array]) -> tuple[Array, list[Array]]:
        """Its likeliest actions, as the student stores them, and its frames and memory after that.

        `past` is what the last rollout gave, or empty. The rollout must keep its observations.
        """
        player = self._player_for(rollout)
        seen, codec = player.seen, self._policy.codec
        lasting = [player.batch.inputs, player.batch.memory] if self._policy.remembers else []
        if past and len(past[0]) == rollout.n_envs:  # otherwise the episodes have restarted
            for array, saved in zip(lasting, past, strict=True):
                array[...] = saved

        observations, actions = rollout.observations(self._student), np.zeros_like(rollout.actions)
        for step in range(rollout.depth):
            seen.observations[...] = observations[step][:, self._inputs]
            seen.starts[...], seen.masks[...] = rollout.starts[step], rollout.masks[step]
            is_idle = ~rollout.valid[step]  # such as a seat whose turn did not come
            held = [array[is_idle] for array in lasting]
            player.observe()
            player.act()
            actions[step] = player.actions
            for array, rows in zip(lasting, held, strict=True):
                array[is_idle] = rows

        actions[..., codec.is_real] = actions[..., codec.is_real].clip(*codec.real_bounds())
        taken = actions * codec.scales + codec.centres
        return self._student.codec.in_stored_units(taken), [array.copy() for array in lasting]

    def _player_for(self, rollout: Rollout) -> Player:
        if self._player is None or self._player.seen.masks.shape != rollout.masks.shape[1:]:
            encoder = self._policy.encoder
            observations = np.zeros((rollout.n_envs, encoder.size), encoder.dtype)
            seen = Observed(observations, rollout.masks[0].copy(), None)
            self._player = Player(self._policy, seen, None)
        return self._player
