"""The settings of a run, which add to those of its agent."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from trustclip.settings.config import MOST_EPISODES, MOST_SEED, PPOConfig, setting
from trustclip.settings.kinds import AS_LIST, NUMBER, ColumnName, Count, Real, Whole
from trustclip.settings.traits import Trait


class RunConfig(PPOConfig):
    """What a run folder's `config.yml` holds."""

    env: str | None = setting(None, "the env's id, if it has one", Trait.NO_FLAG)
    env_modules: Annotated[tuple[str, ...], AS_LIST] = setting(
        (),
        "what a new process must import to know the env's id; a run records it",
        Trait.NEW_ON_RESUME | Trait.NO_FLAG,
    )
    start_from: str | None = setting(
        None, "a run or checkpoint whose weights this run starts from", Trait.STARTS | Trait.NO_FLAG
    )
    reset_noise: bool = setting(
        False, "with start_from, set the noise anew to log_std_init", Trait.NEW_ON_RESUME
    )
    demonstrations: str | None = setting(
        None, "id or folder of a local Minari dataset to clone", Trait.STARTS
    )
    teacher: str | None = setting(
        None, "a run or checkpoint whose actions this run first learns", Trait.STARTS
    )
    teacher_steps: Count | None = setting(
        None, "steps to learn from the teacher before PPO; if none, half of all", Trait.STARTS
    )
    seed: Annotated[int, Field(ge=0, le=MOST_SEED), NUMBER] = setting(
        0, "seed of the weights, the sampling and the envs"
    )
    n_timesteps: Count = setting(
        100_000,
        "env steps to train for, rounded up to whole rollouts",
        Trait.NEW_ON_RESUME | Trait.SCORES,
    )
    checkpoint_every: Count = setting(
        100_000, "steps between checkpoints; at most 5 minutes pass", Trait.NEW_ON_RESUME
    )
    keep_checkpoints: Whole = setting(
        0, "how many of the latest such checkpoints to keep", Trait.NEW_ON_RESUME
    )
    eval_every: Count | None = setting(
        None, "steps between evaluations; one always ends the run", Trait.NEW_ON_RESUME
    )
    eval_episodes: Annotated[int, Field(ge=0, le=MOST_EPISODES), NUMBER] = setting(
        20, "episodes in an evaluation; 0 for none", Trait.NEW_ON_RESUME | Trait.SCORES
    )
    eval_max_episode_steps: Count | None = setting(
        None,
        "where an evaluation cuts an episode; if none, it cuts only endless ones",
        Trait.NEW_ON_RESUME | Trait.SCORES,
    )
    eval_opponent: Literal["auto", "random", "self"] = setting(
        "auto",
        "in a PettingZoo env: random, self, or auto for random if it is zero-sum",
        Trait.NEW_ON_RESUME | Trait.SCORES,
    )
    target_return: Real | None = setting(
        None, "stop once an evaluation reaches this", Trait.NEW_ON_RESUME
    )
    tensorboard: bool = setting(False, "also write TensorBoard logs", Trait.NEW_ON_RESUME)
    wandb: ColumnName | None = setting(
        None, "a Weights & Biases project to copy the log to", Trait.NEW_ON_RESUME
    )
    mlflow: ColumnName | None = setting(
        None, "an MLflow experiment to copy the log to", Trait.NEW_ON_RESUME
    )

    @model_validator(mode="after")
    def _evaluates_if_asked(self) -> Self:
        if not self.eval_episodes and (self.eval_every or self.target_return is not None):
            raise ValueError("eval_every and target_return need eval_episodes above 0")
        return self

    @model_validator(mode="after")
    def _has_the_teacher(self) -> Self:
        if self.teacher_steps and not self.teacher:
            raise ValueError("teacher_steps needs a teacher")
        return self

    def algorithm(self) -> PPOConfig:
        """The agent's settings, without the run's own."""
        given = self.model_fields_set & PPOConfig.model_fields.keys()
        return PPOConfig(**{name: getattr(self, name) for name in given})
