import sys

import protocol

import trustclip as tc

env, steps, values = protocol.settings()
agent, watch = tc.PPO(sys.argv[2] + env, tc.PPOConfig(**values)), protocol.Stopwatch()
learner = agent.core.trainer.learner
learner.update = watch.timing(learner.update)
agent.learn(steps)
figures = watch.figures(values)
protocol.report(**figures, score=agent.evaluate(protocol.EVAL_EPISODES[env]).mean_return)
