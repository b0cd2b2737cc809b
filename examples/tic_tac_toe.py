"""Play tic-tac-toe in the terminal against an agent that has learned it by playing itself.

python examples/tic_tac_toe.py [RUN]

The first start trains the agent and keeps it in RUN, by default runs/tic-tac-toe.
"""

import contextlib
import itertools
import sys
from pathlib import Path

import pettingzoo

import trustclip as tc

GAME = "classic/tictactoe-v3"


def trained_agent(folder):
    if Path(folder).exists():
        return tc.Run(folder).resume().agent  # which finishes it, if it was stopped
    return tc.train(f"pettingzoo:{GAME}", out=folder).agent


def show(observation):
    """The board as the person sees it, with a number on each free square."""
    squares = observation["observation"].reshape(9, 2)
    marks = ["X" if own else "O" if other else str(n) for n, (own, other) in enumerate(squares, 1)]
    print("\n" + "\n".join(" ".join(marks[row : row + 3]) for row in (0, 3, 6)))


def ask_for_move(observation):
    free = [str(n) for n, is_legal in enumerate(observation["action_mask"], 1) if is_legal]
    while (answer := input("You are X. Your square: ").strip()) not in free:
        print(f"Choose one of {', '.join(free)}.")
    return int(answer) - 1


def play(agent, env, person):
    """One game. Gives the person's reward."""
    env.reset()
    for name in env.agent_iter():
        observation, reward, terminated, truncated, _ = env.last()
        if name == person:
            show(observation)
            result = reward
        if terminated or truncated:
            env.step(None)
        else:
            env.step(ask_for_move(observation) if name == person else agent.predict(observation))
    return result


def main(folder="runs/tic-tac-toe"):
    agent, env = trained_agent(folder), pettingzoo.make("aec", GAME)
    print("You take turns to start. Ctrl-C ends the match.")
    with contextlib.suppress(KeyboardInterrupt, EOFError):
        for person in itertools.cycle(env.possible_agents):
            print({1: "You win.", 0: "A draw.", -1: "You lose."}[play(agent, env, person)])


if __name__ == "__main__":
    main(*sys.argv[1:2])
