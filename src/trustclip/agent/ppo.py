"""`PPO`, the public face of training."""

import contextlib
import secrets
from collections.abc import Callable, Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any, Literal, NoReturn, Self

import numpy as np

from trustclip.agent.acting import AgentPlayer, Prediction, Predictor
from trustclip.agent.env import OwnEnv
from trustclip.agent.evaluation import DEFAULT_STEP_LIMIT, Evaluation, evaluate
from trustclip.backends.tensors import Array
from trustclip.checkpoints.changes import changed_config
from trustclip.checkpoints.files import read_checkpoint, write_checkpoint, write_output
from trustclip.checkpoints.migrations import name_tensors
from trustclip.checkpoints.policy import blank_policy, describe_policy
from trustclip.checkpoints.sb3 import importing as sb3_import
from trustclip.checkpoints.sb3.files import is_sb3_file
from trustclip.envs.adapters.pettingzoo.seating import refuse_game_settings
from trustclip.envs.drivers import Driver
from trustclip.envs.source import EnvLike, EnvSource
from trustclip.errors import UsageError, require_extra
from trustclip.explain.decision import Explainer, Explanation
from trustclip.explain.history import history_of
from trustclip.explain.ranking import Ranking, rank_features
from trustclip.explain.survey import survey
from trustclip.games.matches import play_match
from trustclip.games.opponents import against_random
from trustclip.nn.relevance import Rule
from trustclip.policies.base import Policy
from trustclip.policies.choose import make_policy, policy_kind
from trustclip.policies.limits import refuse_if_too_large
from trustclip.ppo.metrics import Metrics
from trustclip.ppo.ranks import Ranks
from trustclip.ppo.rollout import rollout_bytes
from trustclip.ppo.trainer import Trainer, derived_seed
from trustclip.settings.config import MOST_ENVS, MOST_EPISODES, MOST_SEED, SCHEDULES, PPOConfig
from trustclip.settings.kinds import whole

_ALONE = Ranks()


class PPO:
    """An agent, and the state of its training.

    Args:
        env: an id, "module:Id", a function that makes a Gymnasium or PettingZoo env, or a ready
            `VectorEnv`.
        seed: of the weights, the sampling and the envs. None draws one.
        policy: a `torch.nn.Module`, or None for the policy that `config` names.
    """

    def __init__(
        self,
        env: EnvLike,
        config: PPOConfig | None = None,
        seed: int | None = 0,
        policy: Any = None,
        *,
        _ranks: Ranks = _ALONE,
    ) -> None:
        config = PPOConfig() if config is None else config
        if not isinstance(config, PPOConfig):
            raise TypeError(f"config must be a PPOConfig, not {type(config).__name__}")
        if policy is not None and config.policy != "auto":
            raise UsageError(
                f"give a policy module or the setting policy={config.policy!r}, not both"
            )
        self._env = OwnEnv.given(env, config)
        source = self._env.for_training(config)
        observation_space, action_space, n_envs = source.probe()
        if n_envs not in (None, config.n_envs):
            if "n_envs" in config.model_fields_set:
                raise UsageError(
                    f"n_envs is {config.n_envs}, but the env that was given has {n_envs}"
                )
            config = config.model_copy(update={"n_envs": n_envs})
        seed = secrets.randbits(32) if seed is None else whole("seed", seed, highest=MOST_SEED)
        kind = policy_kind(observation_space, config, policy)
        seating = source.seating(config.critic_state)
        refuse_game_settings(config, seating)
        built = make_policy(kind, observation_space, action_space, config, policy, seed, seating)
        refuse_if_too_large(
            rollout_bytes(built, config.n_envs),
            "the rollout buffers",
            "n_envs, n_steps or n_epochs",
        )
        if _ranks.size > 1:
            built.load_weights(_ranks.gather(built.weights())[0])
        self._build(built, seed, _ranks)

    def _build(self, policy: Policy, seed: int, ranks: Ranks) -> None:
        self._policy, self._trainer = policy, Trainer(policy, seed, ranks)
        self._predict_rng = np.random.default_rng([seed, 0, 2])
        self._predictor = Predictor(policy, self._predict_rng)

    def _env_source(self) -> EnvSource:
        return self._env.for_training(self.config)

    @property
    def config(self) -> PPOConfig:
        return self._policy.config

    @property
    def steps(self) -> int:
        """Env steps trained so far. With several agents, each one's decision is a step."""
        return self._trainer.steps

    def learn(
        self,
        steps: int | None = None,
        callback: Callable[[Metrics], Any] | None = None,
        *,
        total_steps: int | None = None,
    ) -> Self:
        """Train for `steps` more env steps, rounded up to whole rollouts.

        Schedules span `total_steps`, or else the longest run asked for so far. With no `steps`,
        this finishes that span. `callback` is called after each iteration, and stops training by
        returning False.
        """
        self._env_source()
        self.config.require(*SCHEDULES)
        goal = self._trainer.plan(steps, total_steps)
        while self.steps < goal:
            try:
                metrics = self._iterate()
            finally:
                self._trainer.close_broken_envs()
            if callback and (verdict := callback(metrics)) is not None and not verdict:
                break
        return self

    def _iterate(self) -> Metrics:
        trainer = self._trainer
        return trainer.iterate(trainer.envs or trainer.open(self._env_source()))

    def predict(
        self,
        observation: Any,
        deterministic: bool = True,
        action_mask: Any = None,
        *,
        agent: Any = None,
    ) -> Any:
        """The action for one observation, as `env.step` takes it.

        With `agent_index`, `agent` names the one whose observation this is.
        """
        return self._predictor.one(observation, deterministic, action_mask, agent)

    def predict_batch(
        self,
        observations: Any,
        deterministic: bool = True,
        action_masks: Any = None,
        *,
        agents: Any = None,
    ) -> Prediction:
        """Actions, values and probabilities for a list of observations, or a vector env's batch."""
        return self._predictor.batch(observations, deterministic, action_masks, agents)

    def player(self, deterministic: bool = True, n_envs: int | None = None) -> AgentPlayer:
        """A function from observations to actions that remembers the episode so far.

        Call its `reset` when an episode starts. With `n_envs`, it takes and gives batches.
        """
        n_envs = None if n_envs is None else whole("n_envs", n_envs, 1, MOST_ENVS)
        return AgentPlayer(self._policy, None if deterministic else self._predict_rng, n_envs)

    def evaluate(
        self,
        episodes: int = 100,
        *,
        deterministic: bool = True,
        seed: int | None = None,
        max_episode_steps: int = DEFAULT_STEP_LIMIT,
        env: EnvLike | None = None,
        env_kwargs: Mapping[str, Any] | None = None,
        opponent: "PPO | Literal['random'] | None" = None,
    ) -> Evaluation:
        """Play whole episodes on separate envs, with the normaliser frozen.

        An agent made from a ready env has no others. Unless `env` gives one, it uses its own, and
        training goes on from the env's saved state or, failing that, from new episodes.
        `env_kwargs` replaces the agent's own.

        In a PettingZoo env the agent plays every seat or, against an `opponent`, each in turn.
        """
        if not (opponent is None or opponent == "random" or isinstance(opponent, PPO)):
            raise UsageError(f"opponent must be 'random' or another agent, not {opponent!r:.80}")
        episodes = whole("episodes", episodes, 1, MOST_EPISODES)
        step_limit = whole("max_episode_steps", max_episode_steps, lowest=1)
        seed = (
            derived_seed(self._trainer.seed)
            if seed is None
            else whole("seed", seed, highest=MOST_SEED)
        )
        source = self._env.for_evaluation(self.config, env, env_kwargs)
        if self._env.is_taken_by(source):
            self._trainer.pause()
        if opponent is not None and source.seating() is None:
            raise UsageError("an opponent needs a PettingZoo env")
        rival = opponent._policy if isinstance(opponent, PPO) else opponent
        return _play(self._policy, source, episodes, seed, rival, deterministic, step_limit)

    def _opponent(self, choice: str) -> Literal["random"] | None:
        """Whom a value of `eval_opponent` stands for."""
        is_contest = choice == "auto" and self._trainer.stakes.is_zero_sum
        return "random" if choice == "random" or is_contest else None

    def explain(
        self,
        observation: Any,
        target: Literal["action", "value"] = "action",
        *,
        action_mask: Any = None,
        part: int = 0,
        rule: Rule | None = None,
        feature_names: Sequence[str] | None = None,
        agent: Any = None,
    ) -> Explanation:
        """Each feature's share of the chosen action or of the value: see `docs/explaining.md`.

        An agent with memory or stacked frames takes a list of the episode's observations so far.
        """
        explainer = Explainer(self._policy, target, part, rule, feature_names)
        return explainer(history_of(self._policy, observation, action_mask, agent))

    def rank_features(
        self,
        episodes: int | None = None,
        target: Literal["action", "value"] = "action",
        *,
        part: int = 0,
        rule: Rule | None = None,
        feature_names: Sequence[str] | None = None,
        top: int = 20,
        measured_episodes: int | None = None,
    ) -> Ranking:
        """Each feature's share of relevance in greedy episodes: see `docs/explaining.md`.

        The `top` ones also get the return that is lost when they are held at their mean.
        """
        episodes = None if episodes is None else whole("episodes", episodes, 1, MOST_EPISODES)
        if measured_episodes:
            measured_episodes = whole("measured_episodes", measured_episodes, 2, MOST_EPISODES)
        explainer = Explainer(self._policy, target, part, rule, feature_names)
        if (source := self._env_source()).is_ready:
            self._trainer.pause()

        def returns_of(player: Policy, n_episodes: int) -> Array:
            seed, opponent = derived_seed(self._trainer.seed), self._opponent("auto")
            return _play(player, source, n_episodes, seed, opponent).returns

        policy, top = self._policy, whole("top", top)
        with contextlib.closing(source.open(1, policy.encoder, policy.codec)) as driver:
            found = survey(policy, self._with_opponent(driver), explainer, episodes)
        return rank_features(found, returns_of, top, measured_episodes)

    def _with_opponent(self, driver: Driver) -> Driver:
        """Against itself, a greedy agent would play the same game every time."""
        return against_random(driver) if self._opponent("auto") else driver

    def export(
        self, path: str | PathLike[str], *, probabilities: bool = False, values: bool = False
    ) -> None:
        """Write deterministic `predict` as an ONNX model: see `docs/explaining.md`."""
        require_extra("onnx", "Export", "onnx", "onnxscript")
        from trustclip.export.model import to_onnx

        model = to_onnx(self._policy, probabilities, values)
        write_output(Path(path), ".onnx", model.SerializeToString())

    def _state(self) -> dict[str, Any]:
        return {
            "env": self._env.id,
            "seed": self._trainer.seed,
            "config": self.config.stored(),
            **describe_policy(self._policy),
            "predict_random": self._predict_rng.bit_generator.state,
            **self._trainer.save_state(),
        }

    def save(self, path: str | PathLike[str]) -> None:
        """Write one checkpoint file, atomically."""
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        write_checkpoint(Path(path), self._state())

    @classmethod
    def load(
        cls,
        path: str | PathLike[str],
        env: EnvLike | None = None,
        *,
        settings: Mapping[str, Any] | None = None,
        policy: Any = None,
        device: str | None = None,
        allow_import: bool = False,
        vec_normalize: Any = None,
        _ranks: Ranks = _ALONE,
    ) -> Self:
        """Open a checkpoint, a run folder or an SB3 `.zip`. Only the last needs an env at once.

        Args:
            env: replaces the saved env id. Needed to train or evaluate if there was none.
            settings: replace saved ones. A change that cannot fit the weights is refused.
            policy: a module like the one that was trained, if that was passed as `policy`.
            device: replaces the saved device of a torch policy.
            allow_import: whether modules that the file names may be imported.
            vec_normalize: for a `.zip`, its `VecNormalize`, or {"mean": ..., "var": ...}.
        """
        path, settings = Path(path), {**(settings or {}), **({"device": device} if device else {})}
        if is_sb3_file(path) and policy is None:
            env, config, fill = sb3_import.prepare(path, env, settings, vec_normalize)
            agent = cls(env, config, _ranks=_ranks)
            fill(agent._policy)
            return agent
        state, agent = read_checkpoint(path), cls.__new__(cls)
        if vec_normalize is not None:
            raise UsageError(f"{path} holds its own normalisers, so it takes no vec_normalize=")
        try:
            config = changed_config(state, settings)
            agent._env = OwnEnv.saved(state, env, config, settings, allow_import)
            built = blank_policy(state, config, policy, allow_import, path)
            agent._build(built, state["seed"], _ranks)
            is_replaced = env is not None and env != state["env"]
            agent._trainer.load_state(name_tensors(state, built), is_replaced)
            if agent._env.is_known_to_differ:
                agent._trainer.forget_envs()
            agent._predict_rng.bit_generator.state = state["predict_random"]
        except UsageError:
            raise
        except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
            raise UsageError(f"{path} is damaged: {error!r:.200}") from error
        return agent

    def __reduce__(self) -> NoReturn:
        # Its envs and buffers are views on each other, which a copy would silently separate.
        raise TypeError("an agent cannot be pickled or copied: use save() and PPO.load()")

    def close(self) -> None:
        """Close the envs that the agent made. It can still predict, be saved, or train again."""
        if self._env.source is not None:
            self._trainer.pause()
            self._env.source.close_probe()


def _play(
    policy: Policy,
    source: EnvSource,
    episodes: int,
    seed: int,
    rival: Policy | Literal["random"] | None,
    deterministic: bool = True,
    step_limit: int = DEFAULT_STEP_LIMIT,
) -> Evaluation:
    n_envs = min(episodes, 128 if source.is_compiled else policy.config.n_envs)
    with contextlib.closing(source.open(n_envs, policy.encoder, policy.codec)) as driver:
        if driver.seating is None:
            return evaluate(policy, driver, episodes, deterministic, seed, step_limit)
        return play_match(policy, rival, driver, episodes, deterministic, seed, step_limit)
