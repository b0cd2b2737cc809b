"""Where today's code differs on purpose from what a release's tests expect.

Besides tests of private code, three things belong here: a wrong result that was corrected, a
refusal or a count that a new feature has outdated, and a point on which the releases disagree,
where the later one holds. Anything else is a broken promise.
"""

# The start of a test's name -> why it may fail.
EXPECTED_FAILURES = {
    "test_a_mistake_gets_one_line[train CartPole-v1 --policy cnn": "a CNN now needs no torch",
    "test_without_torch_a_dict_with_images_trains_flat": "a CNN now needs no torch",
    "test_doubtful_files_are_refused_by_name[use_sde": "use_sde is now a setting",
    "test_unsupported_spaces_name_the_cure": "a Box of whole numbers is now an action space",
    "test_a_change_that_cannot_fit_the_weights_is_refused_by_name[{'log_std_init'": (
        "a run that starts from another now takes a new log_std_init"
    ),
    "test_an_env_that_fails_to_save_does_not_cost_the_weights[object": "it now trains, and warns",
    "test_a_list_of_callbacks_is_refused": "callback may now be a list",
    "test_bad_options_are_named[options0]": "in the torch functions, clip_epsilon may now be 1",
    "test_bad_arguments_are_named[hidden-value5": "zero rows now give a loss of 0",
    # These use private code in ways that cannot become a clean skip. Today's suite has each.
    "test_a_killed_parent_leaves_no_worker": "its child process imports private modules",
    "test_a_run_may_change_its_workers_midway": "it is skipped while its workers are open",
    "test_an_update_reads_nothing_back": "the weights' norm is now read before each rollout",
}

# Text of a test -> what stands in its place, so that the rest of that test still counts.
CHANGED_TEXT = {
    # A format that was still to come has come.
    '"2"}), "version 2, newer"': '"999"}), "version 999, newer"',
    '"3"}), "version 3, newer"': '"999"}), "version 999, newer"',
    # More settings now share their names with SB3's.
    "len(shared) == ": "len(shared) >= ",
    # A section that names an SB3 policy is RL Zoo's, where what is left out has SB3's default. The
    # first release filled it from our preset, and so trained with other settings than Zoo does.
    "policy: MlpPolicy, normalize: true": "policy: mlp, normalize: true",
    # A run that diverges keeps its finished iterations, which the first release lost.
    "tc.PPO.load(tmp_path).steps == 0\n\n\ndef test_two_processes": (
        'tc.PPO.load(tmp_path).steps == read_metrics(tmp_path)["steps"].max(initial=0)'
        "\n\n\ndef test_two_processes"
    ),
    # On the CPU, a reduced loss keeps its gradient for backward, where it kept the logits.
    "[x.data_ptr() for x in wide] == [whole.data_ptr()]": "len(wide) == 1",
    # Workers now have a watchdog, which is one more child, and ends a little after them.
    "workers = psutil.Process(process.pid).children()": (
        "workers = [child for child in psutil.Process(process.pid).children() "
        "if 'watchdog.py' not in str(child.cmdline())]"
    ),
    # An evaluation reset each env twice for an episode, and so played only the odd ones.
    '["eval_info/is_success"][-1] == 0.5': '["eval_info/is_success"][-1] == 0.25',
    "over 4 episodes, is_success 0.5": "over 4 episodes, is_success 0.25",
    '[0, 1, 0, 1], "distance, m": [1, 3, 5, 7]': '[0, 0, 1, 0], "distance, m": [1, 2, 3, 4]',
}
