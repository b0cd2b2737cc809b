"""`PPO`, the public face of training."""

import operator
import secrets
import warnings
from collections.abc import Callable, Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any, Literal, NoReturn, Self

import numpy as np

from trustclip.agent.acting import AgentPlayer, Prediction, Predictor, refuse_if_stateful
from trustclip.agent.changes import changed_config, changes_the_envs, warn_of_kwargs
from trustclip.agent.checkpoint import read_checkpoint, write_checkpoint, write_output
from trustclip.agent.evaluation import DEFAULT_STEP_LIMIT, Evaluation, evaluate
from trustclip.agent.imports import refuse_imports
from trustclip.agent.migrations import name_tensors
from trustclip.agent.trainer import Trainer, derived_seed
from trustclip.envs import spaces
from trustclip.envs.making import imports_named
from trustclip.envs.source import EnvLike, EnvSource
from trustclip.errors import UsageError, require_extra
from trustclip.explain.decision import Explainer, Explanation
from trustclip.nn.relevance import Rule
from trustclip.policies.base import Policy
from trustclip.policies.choose import make_policy, policy_kind
from trustclip.policies.limits import refuse_if_too_large
from trustclip.ppo.metrics import Metrics
from trustclip.ppo.ranks import Ranks
from trustclip.ppo.rollout import rollout_bytes
from trustclip.settings.config import MOST_ENVS, MOST_EPISODES, MOST_SEED, SCHEDULES, PPOConfig

_ALONE = Ranks()


class PPO:
    """An agent, and the state of its training.

    Args:
        env: an id, "module:Id", a function that makes an env, or a ready `VectorEnv`.
        seed: of the weights, the sampling and the envs. None draws one.
        policy: a `torch.nn.Module`, or None for the policy that `config` names.
    """

    # Modules that a checkpoint names for its env and its wrappers, and that nobody has approved.
    _untrusted_env: Sequence[str] = ()
    _untrusted_wrappers: Sequence[str] = ()
    _warned_of_schedules = False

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
        self._env_id = env if isinstance(env, str) else None
        self._source: EnvSource | None = EnvSource.from_config(env, config)
        self._checked(self._source, config)
        observation_space, action_space, n_envs = self._source.probe()
        if n_envs not in (None, config.n_envs):
            if "n_envs" in config.model_fields_set:
                raise UsageError(
                    f"n_envs is {config.n_envs}, but the env that was given has {n_envs}"
                )
            config = config.model_copy(update={"n_envs": n_envs})
        seed = secrets.randbits(32) if seed is None else _whole("seed", seed, highest=MOST_SEED)
        kind = policy_kind(observation_space, config, policy)
        built = make_policy(kind, observation_space, action_space, config, policy, seed)
        refuse_if_too_large(
            rollout_bytes(built, config.n_envs), "the rollout buffers", "n_envs or n_steps"
        )
        if _ranks.size > 1:
            built.load_weights(_ranks.gather(built.weights())[0])
        self._build(built, seed, _ranks)

    def _build(self, policy: Policy, seed: int, ranks: Ranks) -> None:
        self._policy, self._trainer = policy, Trainer(policy, seed, ranks)
        self._predict_rng = np.random.default_rng([seed, 0, 2])
        self._predictor = Predictor(policy, self._predict_rng)

    def _env_source(self) -> EnvSource:
        if self._source is None:
            raise UsageError("this agent's env had no id to save: pass env= to PPO.load")
        refuse_imports(self._untrusted_env, "the checkpoint")
        return self._checked(self._source, self.config)

    def _checked(self, source: EnvSource, config: PPOConfig) -> EnvSource:
        if not source.is_ready:
            refuse_imports(self._untrusted_wrappers, "the checkpoint")
            config.require("env_kwargs", "env_wrapper")
        return source

    @property
    def config(self) -> PPOConfig:
        return self._policy.config

    @property
    def steps(self) -> int:
        """Env steps trained so far."""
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
        goal = self._plan(steps, total_steps)
        while self.steps < goal:
            try:
                metrics = self._iterate()
            finally:
                self._trainer.close_broken_envs()
            if callback and (verdict := callback(metrics)) is not None and not verdict:
                break
        return self

    def _plan(self, steps: int | None, total_steps: int | None) -> int:
        """Set the span of the schedules, and give the step count to train to."""
        trainer, problem = self._trainer, None
        if total_steps is not None:
            trainer.planned_steps = _whole("total_steps", total_steps, lowest=1)
        elif steps is None and not trainer.planned_steps:
            raise UsageError("there is no run to finish: pass the number of steps")
        goal = trainer.planned_steps if steps is None else self.steps + _whole("steps", steps)
        if total_steps is None and goal > trainer.planned_steps:
            trainer.planned_steps = goal
            if 0 < self.steps < goal:
                problem = (
                    "jumps back up whenever learn adds steps: pass total_steps= to set its span"
                )
        elif self.steps < goal and goal > trainer.planned_steps:
            problem = f"stays at its end after total_steps, {trainer.planned_steps:,}"
        moving = [name for name in SCHEDULES if not isinstance(getattr(self.config, name), float)]
        if problem and moving and not self._warned_of_schedules:
            self._warned_of_schedules = True
            warnings.warn(f"the schedule of {moving[0]} {problem}", stacklevel=3)
        return goal

    def _iterate(self) -> Metrics:
        trainer = self._trainer
        return trainer.iterate(trainer.envs or trainer.open(self._env_source()))

    def predict(self, observation: Any, deterministic: bool = True, action_mask: Any = None) -> Any:
        """The action for one observation, as `env.step` takes it."""
        return self._predictor.one(observation, deterministic, action_mask)

    def predict_batch(
        self, observations: Any, deterministic: bool = True, action_masks: Any = None
    ) -> Prediction:
        """Actions, values and probabilities for a list of observations, or a vector env's batch."""
        return self._predictor.batch(observations, deterministic, action_masks)

    def player(self, deterministic: bool = True, n_envs: int | None = None) -> AgentPlayer:
        """A function from observations to actions that remembers the episode so far.

        Call its `reset` when an episode starts. With `n_envs`, it takes and gives batches.
        """
        n_envs = None if n_envs is None else _whole("n_envs", n_envs, 1, MOST_ENVS)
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
    ) -> Evaluation:
        """Play whole episodes on separate envs, with the normaliser frozen.

        An agent made from a ready env has no others. Unless `env` gives one, it uses its own, and
        training goes on from the env's saved state or, failing that, from new episodes.
        `env_kwargs` replaces the agent's own.
        """
        episodes = _whole("episodes", episodes, 1, MOST_EPISODES)
        step_limit = _whole("max_episode_steps", max_episode_steps, lowest=1)
        seed = (
            derived_seed(self._trainer.seed)
            if seed is None
            else _whole("seed", seed, highest=MOST_SEED)
        )
        source = self._evaluation_source(env, env_kwargs)
        if source.is_ready and self._source and source.env is self._source.env:
            self._trainer.pause()
        n_envs = min(episodes, 128 if source.is_compiled else self.config.n_envs)
        driver = source.open(n_envs, self._policy.encoder, self._policy.codec)
        try:
            return evaluate(self._policy, driver, episodes, deterministic, seed, step_limit)
        finally:
            driver.close()

    def _evaluation_source(
        self, env: EnvLike | None, env_kwargs: Mapping[str, Any] | None
    ) -> EnvSource:
        if env is None and (env_kwargs is None or self._source is None):
            return self._env_source()
        if env is None and self._source:
            refuse_imports(self._untrusted_env, "the checkpoint")
            env = self._source.env
        assert env is not None
        if env_kwargs is None:
            warn_of_kwargs(self.config, self._env_id, env)
        config = self.config if env_kwargs is None else self.config.replace(env_kwargs=env_kwargs)
        return self._checked(EnvSource.from_config(env, config, loading=not env_kwargs), config)

    def explain(
        self,
        observation: Any,
        target: Literal["action", "value"] = "action",
        *,
        action_mask: Any = None,
        part: int = 0,
        rule: Rule | None = None,
        feature_names: Sequence[str] | None = None,
    ) -> Explanation:
        """Each feature's share of the chosen action or of the value: see `docs/explaining.md`."""
        refuse_if_stateful(self._policy, "explain", "`trustclip explain`")
        explainer = Explainer(self._policy, target, part, rule, feature_names)
        return explainer.of_observation(observation, action_mask)

    def export(
        self, path: str | PathLike[str], *, probabilities: bool = False, values: bool = False
    ) -> None:
        """Write deterministic `predict` as an ONNX model: see `docs/explaining.md`."""
        require_extra("onnx", "Export", "onnx", "onnxscript")
        from trustclip.export.model import to_onnx

        model = to_onnx(self._policy, probabilities, values)
        write_output(Path(path), ".onnx", model.SerializeToString())

    def _state(self) -> dict[str, Any]:
        policy = self._policy
        return {
            "env": self._env_id,
            "seed": self._trainer.seed,
            "config": self.config.stored(),
            "policy_kind": policy.kind,
            "observation_space": spaces.describe(policy.encoder.space),
            "action_space": spaces.describe(policy.codec.space),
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
        _ranks: Ranks = _ALONE,
    ) -> Self:
        """Open a checkpoint or a run folder. No env is made until one is needed.

        Args:
            env: replaces the saved env id. Needed to train or evaluate if there was none.
            settings: replace saved ones. A change that cannot fit the weights is refused.
            policy: a module like the one that was trained, if that was passed as `policy`.
            device: replaces the saved device of a torch policy.
            allow_import: whether modules that the file names may be imported.
        """
        state, agent = read_checkpoint(Path(path)), cls.__new__(cls)
        settings = {**(settings or {}), **({"device": device} if device else {})}
        try:
            config = changed_config(state, settings)
            chosen = state["env"] if env is None else env
            agent._env_id = chosen if isinstance(chosen, str) else None
            agent._source = (
                None if chosen is None else EnvSource.from_config(chosen, config, loading=True)
            )
            if not allow_import:
                agent._untrusted_env = imports_named(state["env"] if env is None else None, ())
                named = () if "env_wrapper" in settings else config.env_wrapper
                agent._untrusted_wrappers = imports_named(None, named)
            if "env_kwargs" not in settings:
                warn_of_kwargs(config, state["env"], env)
            if policy is None and state["policy_kind"] == "module":
                raise UsageError(
                    f"{path} holds the weights of a torch module: pass one like it as policy="
                )
            if policy is None and ":" in config.policy and not allow_import:
                refuse_imports([config.policy.partition(":")[0]], path)
            if policy is not None and state["policy_kind"] == "mlp":
                raise UsageError(f"{path} holds the built-in MLP, so it takes no policy=")
            both = [spaces.rebuild(state[name]) for name in ("observation_space", "action_space")]
            kind = state["policy_kind"] if policy is None else "module"
            built = make_policy(kind, both[0], both[1], config, policy, seed=None)
            agent._build(built, state["seed"], _ranks)
            agent._trainer.load_state(name_tensors(state, built), chosen != state["env"])
            if changes_the_envs(state, agent._env_id, config):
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
        if self._source is not None:
            self._trainer.pause()
            self._source.close_probe()


def _whole(name: str, value: Any, lowest: int = 0, highest: int = 2**63 - 1) -> int:
    whole = int(value) if isinstance(value, float) and value.is_integer() else operator.index(value)
    if whole < lowest:
        raise UsageError(f"{name} must be at least {lowest}, not {value!s:.30}")
    if whole > highest:
        raise UsageError(f"{name} must be at most {highest:.3g}")
    return whole
