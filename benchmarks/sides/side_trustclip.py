import sys

import protocol

import trustclip as tc
from trustclip.ppo import loop

steps, values = protocol.settings()
watch = protocol.Stopwatch()
loop.update = watch.timing(loop.update)
agent = tc.PPO(sys.argv[2], tc.PPOConfig(**values)).learn(steps)
protocol.report(**watch.figures(values), score=agent.evaluate(protocol.EVAL_EPISODES).mean_return)
