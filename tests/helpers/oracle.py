"""The losses in float64 torch autograd, written plainly, and random inputs for them."""

import numpy as np
import torch

TOLERANCE = {np.float32: 1e-5, np.float64: 1e-12}


def log_probs_and_entropy(logits, actions, temperature=1.0):
    all_log_probs = torch.log_softmax(logits / temperature, dim=-1)
    legal = all_log_probs.masked_fill(logits == -np.inf, 0.0)
    entropy = -(all_log_probs.exp() * legal).sum(-1)
    return all_log_probs.gather(-1, actions.long()[..., None])[..., 0], entropy


def clipped_terms(log_probs, old, advantages, low=0.2, high=None, dual=None):
    ratio = (log_probs - old).exp()
    clipped = ratio.clamp(1 - low, 1 + (low if high is None else high))
    objective = torch.minimum(ratio * advantages, clipped * advantages)
    if dual is not None:
        objective = torch.where(advantages < 0, objective.maximum(dual * advantages), objective)
    return -objective


def kl_estimate(log_probs, reference):
    ratio = (reference - log_probs).exp()
    return ratio - ratio.log() - 1


def cispo_terms(log_probs, old, advantages, low, high):
    return -(log_probs - old).exp().clamp(1 - low, 1 + high).detach() * advantages * log_probs


def sapo_terms(log_probs, old, advantages, positive, negative):
    t = torch.full_like(log_probs, negative).masked_fill(advantages > 0, positive)
    return -advantages * 4 / t * torch.sigmoid(t * ((log_probs - old).exp() - 1))


def clamped_kl_estimate(log_probs, reference):
    """With both of verl's clamps."""
    distance = (reference - log_probs).clamp(-20, 20)
    return (distance.exp() - distance - 1).clamp(-10, 10)


def ppo(logits, actions, old, advantages, epsilon, entropy_coef=0.0):
    log_probs, entropy = log_probs_and_entropy(logits, actions)
    return (clipped_terms(log_probs, old, advantages, epsilon) - entropy_coef * entropy).mean()


def policy_gradient(logits, actions, returns):
    return -(returns * log_probs_and_entropy(logits, actions)[0]).mean()


def cross_entropy(logits, targets):
    return torch.nn.functional.cross_entropy(logits, targets.long())


def dqn(q_values, actions, targets):
    return ((q_values.gather(1, actions.long()[:, None])[:, 0] - targets) ** 2).mean()


def mse(predictions, targets):
    return ((predictions - targets) ** 2).mean()


def differentiate(function, *arguments, **options):
    tensors = [a if type(a) is float else torch.tensor(np.array(a)).double() for a in arguments]
    value = function(tensors[0].requires_grad_(), *tensors[1:], **options)
    value.backward()
    return value.item(), tensors[0].grad.numpy()


def relative_error(found, expected):
    found, expected = (
        each.detach().double().cpu().numpy() if torch.is_tensor(each) else np.asarray(each, float)
        for each in (found, expected)
    )
    assert found.shape == expected.shape
    return np.linalg.norm(found - expected) / max(np.linalg.norm(expected), 1e-300)


def ppo_inputs(n_rows, width, dtype=np.float32, seed=0, spread=2.0):
    """Ratios cycle through both sides of both bounds of 0.2, with both signs of advantage."""
    rng = np.random.default_rng(seed)
    logits = (rng.uniform(-1, 1, (n_rows, width)) * spread).astype(dtype)
    actions = rng.integers(width, size=n_rows)
    ratios = np.resize([0.85, 1.15, 0.5, 0.79, 0.81, 1.19, 1.21, 2.0], n_rows)
    signs = np.resize(np.repeat([1, -1], 8), n_rows)
    new, _ = log_probs_and_entropy(torch.tensor(logits).double(), torch.tensor(actions))
    old = (new.numpy() - np.log(ratios)).astype(dtype)
    return logits, actions, old, (signs * rng.uniform(0.1, 2, n_rows)).astype(dtype)
