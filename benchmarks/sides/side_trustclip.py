import sys

import protocol

import trustclip as tc

steps, values = protocol.settings()
agent, watch = tc.PPO(sys.argv[2], tc.PPOConfig(**values)), protocol.Stopwatch()
learner = agent._trainer.learner
learner.update = watch.timing(learner.update)
agent.learn(steps)
protocol.report(**watch.figures(values), score=agent.evaluate(protocol.EVAL_EPISODES).mean_return)
