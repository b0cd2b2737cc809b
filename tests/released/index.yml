# Release -> its page or example -> the files in blocks/ that hold its code, in order.
# A file is named SOURCE-DIGEST.LANGUAGE.txt, where DIGEST starts the SHA-256 of its text. Releases
# share a file if they share the text, and no file is ever edited.
90d8afd:
  README.md:
  - readme-49eab889.sh.txt
  - readme-b00cdf10.python.txt
  - readme-36120431.python.txt
  docs/environments.md:
  - environments-eecf35ad.sh.txt
  - environments-4d84f6cd.python.txt
  - environments-7a6e6494.python.txt
  - environments-109d4003.python.txt
  docs/explaining.md:
  - explaining-6f055639.sh.txt
  - explaining-a7e09584.python.txt
  - explaining-06889ca4.python.txt
  docs/losses.md:
  - losses-0f09b65d.python.txt
  - losses-c3ae8f21.python.txt
  docs/runs.md:
  - runs-39367e00.sh.txt
  - runs-3e9da16f.sh.txt
  - runs-29c2edc6.sh.txt
  docs/training.md:
  - training-e521c6e2.python.txt
  - training-7cad20fc.sh.txt
  - training-975ba89f.yaml.txt
  examples/clone_policy.py:
  - clone_policy-6d4044c8.python.txt
  examples/dqn.py:
  - dqn-a4567cfe.python.txt
  examples/finetune_distilgpt2.py:
  - finetune_distilgpt2-ae9ecc44.python.txt
  examples/grid_game.py:
  - grid_game-dcc1a449.python.txt
  examples/own_ppo_loop.py:
  - own_ppo_loop-2cb93989.python.txt
  examples/reinforce.py:
  - reinforce-6e2f84c6.python.txt
422119d:
  README.md:
  - readme-49eab889.sh.txt
  - readme-02e3f5ca.python.txt
  - readme-36120431.python.txt
  docs/environments.md:
  - environments-cec7747e.sh.txt
  - environments-e8468f9d.sh.txt
  - environments-4d84f6cd.python.txt
  - environments-7a6e6494.python.txt
  - environments-109d4003.python.txt
  - environments-6b076169.yaml.txt
  docs/explaining.md:
  - explaining-6f055639.sh.txt
  - explaining-a7e09584.python.txt
  - explaining-b910878c.sh.txt
  - explaining-06889ca4.python.txt
  docs/losses.md:
  - losses-0f09b65d.python.txt
  - losses-c3ae8f21.python.txt
  - losses-b7364763.python.txt
  - losses-c45b9248.python.txt
  docs/memory.md:
  - memory-e6216c39.python.txt
  - memory-5b910975.python.txt
  - memory-e050aa4a.python.txt
  docs/migrating.md:
  - migrating-1116d0a1.python.txt
  - migrating-4575975a.python.txt
  docs/multiagent.md:
  - multiagent-fbd95545.python.txt
  - multiagent-4cafd0ee.yaml.txt
  docs/runs.md:
  - runs-39367e00.sh.txt
  - runs-9cc40e48.python.txt
  - runs-09950a94.sh.txt
  - runs-a141f08c.python.txt
  - runs-3e9da16f.sh.txt
  - runs-29c2edc6.sh.txt
  docs/training.md:
  - training-e521c6e2.python.txt
  - training-555c473e.python.txt
  - training-7cad20fc.sh.txt
  - training-975ba89f.yaml.txt
  docs/tuning.md:
  - tuning-faac40ff.python.txt
  - tuning-33b12ecc.sh.txt
  examples/clone_policy.py:
  - clone_policy-6d4044c8.python.txt
  examples/dqn.py:
  - dqn-a4567cfe.python.txt
  examples/finetune_distilgpt2.py:
  - finetune_distilgpt2-d2b4aab9.python.txt
  examples/grid_game.py:
  - grid_game-dcc1a449.python.txt
  examples/own_ppo_loop.py:
  - own_ppo_loop-2cb93989.python.txt
  examples/recall.py:
  - recall-c2441bb8.python.txt
  examples/reinforce.py:
  - reinforce-6e2f84c6.python.txt
  examples/tic_tac_toe.py:
  - tic_tac_toe-4a3ee87a.python.txt
9fd54c0:
  README.md:
  - readme-49eab889.sh.txt
  - readme-acc22958.python.txt
  - readme-36120431.python.txt
  docs/auto.md:
  - auto-cd449a0d.sh.txt
  - auto-9615c5ae.python.txt
  docs/environments.md:
  - environments-cec7747e.sh.txt
  - environments-d4f9e096.python.txt
  - environments-e8468f9d.sh.txt
  - environments-ef85dac3.python.txt
  - environments-7a6e6494.python.txt
  - environments-8bc1ce99.python.txt
  - environments-109d4003.python.txt
  - environments-6b076169.yaml.txt
  docs/explaining.md:
  - explaining-6f055639.sh.txt
  - explaining-a7e09584.python.txt
  - explaining-b910878c.sh.txt
  - explaining-06889ca4.python.txt
  docs/losses.md:
  - losses-0f09b65d.python.txt
  - losses-c3ae8f21.python.txt
  - losses-b7364763.python.txt
  - losses-c45b9248.python.txt
  docs/memory.md:
  - memory-e6216c39.python.txt
  - memory-5b910975.python.txt
  - memory-e050aa4a.python.txt
  docs/migrating.md:
  - migrating-1116d0a1.python.txt
  - migrating-4575975a.python.txt
  docs/multiagent.md:
  - multiagent-fbd95545.python.txt
  - multiagent-4cafd0ee.yaml.txt
  docs/robots.md:
  - robots-07ba9601.python.txt
  - robots-42bb01f7.sh.txt
  docs/runs.md:
  - runs-39367e00.sh.txt
  - runs-9cc40e48.python.txt
  - runs-88cceb36.sh.txt
  - runs-09950a94.sh.txt
  - runs-a141f08c.python.txt
  - runs-3e9da16f.sh.txt
  - runs-29c2edc6.sh.txt
  docs/steering.md:
  - steering-5fa93b82.python.txt
  - steering-b3ff96b6.python.txt
  - steering-63ecff38.python.txt
  - steering-84caf8c3.python.txt
  - steering-20d09172.python.txt
  - steering-beb0db95.python.txt
  docs/training.md:
  - training-e521c6e2.python.txt
  - training-555c473e.python.txt
  - training-7cad20fc.sh.txt
  - training-cada1b16.python.txt
  - training-975ba89f.yaml.txt
  docs/tuning.md:
  - tuning-faac40ff.python.txt
  - tuning-33b12ecc.sh.txt
  examples/clone_policy.py:
  - clone_policy-6d4044c8.python.txt
  examples/dqn.py:
  - dqn-a4567cfe.python.txt
  examples/grid_game.py:
  - grid_game-dcc1a449.python.txt
  examples/grpo_with_trl.py:
  - grpo_with_trl-5f50282d.python.txt
  examples/own_ppo_loop.py:
  - own_ppo_loop-2cb93989.python.txt
  examples/recall.py:
  - recall-c2441bb8.python.txt
  examples/reinforce.py:
  - reinforce-6e2f84c6.python.txt
  examples/tic_tac_toe.py:
  - tic_tac_toe-4a3ee87a.python.txt
