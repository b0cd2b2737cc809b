"""`PPO`, the public face of training."""

from collections.abc import Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any, Literal, NoReturn, Self

from trustclip.agent.acting import AgentPlayer, GroupsPlayer, Prediction, Predictor
from trustclip.agent.core import Core
from trustclip.agent.evaluation import Evaluation, evaluate
from trustclip.backends.tensors import Array
from trustclip.checkpoints.files import write_checkpoint, write_output
from trustclip.envs.sources.source import EnvLike
from trustclip.errors import UsageError, require_extra
from trustclip.explain.decision import Explainer, Explanation
from trustclip.explain.history import history_of
from trustclip.explain.ranking import Ranking, rank_features
from trustclip.explain.survey import survey
from trustclip.imitation.cloning import Imitation
from trustclip.loop.callbacks.base import CallbackLike, Callbacks
from trustclip.loop.envs import derived_seed
from trustclip.loop.loop import Loop
from trustclip.nn.relevance import Rule
from trustclip.policies.base import Policy
from trustclip.policies.resizing import for_observations
from trustclip.settings.config import MOST_ENVS, MOST_EPISODES, MOST_SEED, PPOConfig
from trustclip.settings.kinds import whole


class PPO:
    """An agent, and the state of its training: `PPO("CartPole-v1").learn(30_000)`.

    Args:
        env: an id, "module:Id", a function that makes a Gymnasium or PettingZoo env, or a ready
            `VectorEnv`.
        config: its settings. None gives the defaults, which are Stable-Baselines3's.
        seed: of the weights, the sampling and the envs. None draws one.
        policy: a `torch.nn.Module`, or None for the policy that `config` names.
    """

    def __init__(
        self,
        env: EnvLike,
        config: PPOConfig | None = None,
        seed: int | None = 0,
        policy: Any = None,
    ) -> None:
        config = PPOConfig() if config is None else config
        if not isinstance(config, PPOConfig):
            raise TypeError(f"config must be a PPOConfig, not {type(config).__name__}")
        self._wrap(Core.new(env, config, seed, policy))

    @classmethod
    def from_core(cls, core: Core) -> Self:
        """For the rest of trustclip. Neither this nor `core` is part of the public interface."""
        return cls.__new__(cls)._wrap(core)

    def _wrap(self, core: Core) -> Self:
        self.core = core
        self._predictors = {x: Predictor(x, core.predict_rng) for x in core.roles.policies.values()}
        return self

    @property
    def config(self) -> PPOConfig:
        """The settings now in use, with any that a callback has changed."""
        return self.core.roles.config

    @property
    def steps(self) -> int:
        """Env steps trained so far. With several agents, each one's decision is a step."""
        return self.core.trainer.progress.steps

    def learn(
        self,
        steps: int | None = None,
        callback: CallbackLike | None = None,
        *,
        total_steps: int | None = None,
    ) -> Self:
        """Train for `steps` more env steps, rounded up to whole rollouts.

        Schedules span `total_steps`, or else the longest run asked for so far. With no `steps`,
        this finishes that span. `callback` is a `Callback`, a function or a list of those.
        A function is given each iteration's `Metrics`, and stops training by returning False.

        Returns:
            This agent.
        """
        training = self.core.training
        self.core.source()  # an env that may not be made is refused before anything changes
        callbacks = Callbacks.of(callback)
        self.config.require_schedules()
        goal = training.plan(steps, total_steps)
        callbacks.warn_of_unknown_hooks()
        try:
            Loop(training, goal, callbacks, self).run()
        finally:
            training.envs.close_if_broken()
        return self

    def imitate(
        self,
        episodes: Any,
        *,
        epochs: int | None = None,
        learning_rate: float = 1e-3,
        warmup_steps: int | None = None,
    ) -> Imitation:
        """Clone an expert, and get ready for `learn` to improve on it: see `docs/steering.md`.

        Args:
            episodes: a Minari dataset, the id or folder of a local one, or a list of dicts of
                "observations", "actions" and "rewards".
            epochs: the most passes over them. Cloning ends once the held-out error stops falling.
            warmup_steps: `learn` trains only the critic for this many env steps. None chooses.

        Returns:
            How close the clone's actions are to the expert's.
        """
        return self.core.training.imitate(episodes, epochs, learning_rate, warmup_steps)

    def predict(
        self,
        observation: Any,
        deterministic: bool = True,
        action_mask: Any = None,
        *,
        agent: Any = None,
    ) -> Any:
        """The action for one observation, as `env.step` takes it.

        Args:
            deterministic: True gives the likeliest action, and False draws one.
            action_mask: true for each legal action.
            agent: with groups or `agent_index`, the one whose observation this is.
        """
        predictor = self._predictors[self.core.roles.policy_of(agent)]
        return predictor.one(observation, deterministic, action_mask, agent)

    def predict_batch(
        self,
        observations: Any,
        deterministic: bool = True,
        action_masks: Any = None,
        *,
        agents: Any = None,
    ) -> Prediction:
        """Actions, values and probabilities for a list of observations, or a vector env's batch.

        The other arguments are those of `predict`, with an entry for each observation.
        """
        predictor = self._predictors[self.core.roles.policy_of_all(agents)]
        return predictor.batch(observations, deterministic, action_masks, agents)

    def player(
        self, deterministic: bool = True, n_envs: int | None = None
    ) -> AgentPlayer | GroupsPlayer:
        """A function from observations to actions that remembers the episode so far.

        Call its `reset` when an episode starts. With `n_envs`, it takes and gives batches.
        """
        n_envs = None if n_envs is None else whole("n_envs", n_envs, 1, MOST_ENVS)
        roles, rng = self.core.roles, None if deterministic else self.core.predict_rng
        if self.config.groups:
            return GroupsPlayer(roles, rng, n_envs)
        return AgentPlayer(roles.first, rng, n_envs)

    def evaluate(
        self,
        episodes: int = 100,
        *,
        deterministic: bool = True,
        seed: int | None = None,
        max_episode_steps: int | None = None,
        env: EnvLike | None = None,
        env_kwargs: Mapping[str, Any] | None = None,
        opponent: "PPO | Literal['random'] | None" = None,
        fixed: Mapping[str, Any] | None = None,
    ) -> Evaluation:
        """Play whole episodes on separate envs, with the normaliser frozen.

        An agent made from a ready env has no others. Unless `env` gives one, it uses its own, and
        training goes on from the env's saved state or, failing that, from new episodes.
        `env_kwargs` replaces the agent's own. In a batch of your own, every env plays at least
        once, and weighs the same. Episodes are cut at `max_episode_steps`: by default,
        only if they seem endless. With no `seed`, all agents play the same episodes.

        In a PettingZoo env the agent plays every seat or, against an `opponent`, each side in turn.
        `fixed` gives groups or agents to others, as that setting does. The result has each group's
        mean return in `groups`, and `mean_return` is that of the first one that the agent plays.

        Returns:
            `mean_return` and other figures, and each episode's `returns`, `lengths` and `info`.
        """
        if not (opponent is None or opponent == "random" or isinstance(opponent, PPO)):
            raise UsageError(f"opponent must be 'random' or another agent, not {opponent!r:.80}")
        episodes = whole("episodes", episodes, 1, MOST_EPISODES)
        if max_episode_steps is not None:
            max_episode_steps = whole("max_episode_steps", max_episode_steps, lowest=1)
        if seed is None:
            seed = derived_seed(self.core.eval_seed)
        seed = whole("seed", seed, highest=MOST_SEED)
        envs = self.core.envs
        source = envs.source_for(self.config, env, env_kwargs)
        match = self.core.match(source, opponent, self.config.replace(fixed=fixed).fixed)
        step_limit = self.core.step_limit(source, max_episode_steps)
        policy = match.policy or self.core.policy
        return evaluate(policy, envs, source, episodes, seed, step_limit, match, deterministic)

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

        Args:
            part: which part of the action to explain, if it has several.
            rule: a relevance rule from `trustclip.nn`, in place of the default.
            feature_names: of the observation's entries, in place of the config's.
        """
        policy = self.core.roles.policy_of(agent)
        if policy.design.reads_sets:
            seen, mask = policy.as_seen(observation, action_mask, agent)
            policy = for_observations(policy, [seen], [mask])
        explainer = Explainer(policy, target, part, rule, feature_names)
        return explainer(history_of(policy, observation, action_mask, agent), each_row=True)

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
        group: str | None = None,
    ) -> Ranking:
        """Each feature's share of relevance in greedy episodes: see `docs/explaining.md`.

        The `top` ones also get the return that is lost when they are held at their mean.

        That is measured over `measured_episodes`. `group` chooses among a game's policies. The
        other arguments are those of `explain`.
        """
        episodes = None if episodes is None else whole("episodes", episodes, 1, MOST_EPISODES)
        if measured_episodes:
            measured_episodes = whole("measured_episodes", measured_episodes, 2, MOST_EPISODES)
        policy, top = self.core.roles.policy_of_group(group), whole("top", top)
        explainer = Explainer(policy, target, part, rule, feature_names)
        envs, source = self.core.envs, self.core.source()
        step_limit = self.core.step_limit(source)
        match = self.core.match(source, self.core.opponent(), policy=policy).first_leg()

        def returns_of(player: Policy, n_episodes: int) -> Array:
            seed = derived_seed(self.core.eval_seed)
            return evaluate(player, envs, source, n_episodes, seed, step_limit, match).by_episode

        with envs.lend(source, 1, policy.encoder, policy.codec, True, match.table) as driver:
            found = survey(policy, driver, explainer, episodes, step_limit, match)
        return rank_features(found, returns_of, top, measured_episodes)

    def export(
        self,
        path: str | PathLike[str],
        *,
        probabilities: bool = False,
        values: bool = False,
        group: str | None = None,
    ) -> None:
        """Write deterministic `predict` as an ONNX model: see `docs/explaining.md`.

        `path` ends in .onnx. `probabilities` and `values` add those outputs to the model.
        `group` chooses among a game's policies.
        """
        require_extra("onnx", "Export", "onnx", "onnxscript")
        from trustclip.export.metadata import add_metadata
        from trustclip.export.model import to_onnx

        core, policy = self.core, self.core.roles.policy_of_group(group)
        model = to_onnx(policy, probabilities, values)
        source = {"env": core.envs.record.id, "seed": core.seed, "steps": self.steps}
        add_metadata(model, policy, core.origin, source | ({"group": group} if group else {}))
        write_output(Path(path), ".onnx", model.SerializeToString())

    def save(self, path: str | PathLike[str]) -> None:
        """Write the agent and its training's state to one file, atomically. `PPO.load` opens it."""
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        write_checkpoint(Path(path), self.core.state())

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
    ) -> Self:
        """Open a checkpoint, a run folder or an SB3 `.zip`. Only the last needs an env at once.

        Args:
            env: replaces the saved env id. Needed to train or evaluate if there was none.
            settings: replace saved ones. A change that cannot fit the weights is refused.
            policy: a module like the one that was trained, if that was passed as `policy`.
            device: replaces the saved device, as for an agent that trained on a GPU.
            allow_import: whether modules that the file names may be imported.
            vec_normalize: for a `.zip`, its `VecNormalize`, or {"mean": ..., "var": ...}.
                False says that its observations were not normalised.
        """
        settings = {**(settings or {}), **({"device": device} if device else {})}
        core = Core.load(Path(path), env, settings, policy, allow_import, vec_normalize)
        return cls.from_core(core)

    def __reduce__(self) -> NoReturn:
        # Its envs and buffers are views on each other, which a copy would silently separate.
        raise TypeError("an agent cannot be pickled or copied: use save() and PPO.load()")

    def close(self) -> None:
        """Close the envs that the agent made. It can still predict, be saved, or train again."""
        self.core.envs.close()
