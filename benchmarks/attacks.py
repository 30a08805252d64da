"""Compares the built-in attacks with published implementations, on a trained image classifier.

    python benchmarks/attacks.py RUN EPSILON [--batches N]

All attack the same batches of the test split, through `raytrain eval`. It needs torchattacks and pyautoattack,
which is the authors' AutoAttack as a package.
"""

import argparse
import time

import raytrain

AUTOATTACK = "pyautoattack:AutoAttack"
ATTACKS = {
    "PGD-100, raytrain": {"kind": "pgd", "steps": 100, "step_size": 0.01},
    "PGD-100, torchattacks": {"kind": "torchattacks:PGD", "args": {"steps": 100, "alpha": 0.01}},
    "APGD-CE, raytrain": {"kind": "apgd", "steps": 100},
    "APGD-CE, torchattacks": {"kind": "torchattacks:APGD", "args": {"steps": 100}},
    "APGD-CE with 5 restarts, raytrain": {"kind": "apgd", "steps": 100, "restarts": 5},
    "APGD-CE with 5 restarts, AutoAttack": {"kind": AUTOATTACK, "args": {"version": "custom", "attacks": ["apgd-ce"]}},
    "APGD-DLR, raytrain": {"kind": "apgd", "steps": 100, "loss": "dlr"},
    "APGD-DLR, torchattacks": {"kind": "torchattacks:APGD", "args": {"steps": 100, "loss": "dlr"}},
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("run")
    parser.add_argument("epsilon", type=float)
    parser.add_argument("--batches", type=int, default=10)
    options = parser.parse_args()
    for name, attack in ATTACKS.items():
        began = time.perf_counter()
        settings = {"eval.attack": {**attack, "epsilon": options.epsilon}, "eval.max_batches": options.batches}
        report = raytrain.eval(options.run, settings)
        seconds = time.perf_counter() - began
        print(f"{name}: {report['robust_accuracy']:.1%}, clean {report['accuracy']:.1%}, {seconds:.0f} s", flush=True)


if __name__ == "__main__":
    main()
