"""The benchmark classifiers as MODEL factories, such as zoo_models.py:squeezenet. Set SHARED to their folder."""

import importlib
import os
import sys

import feint

sys.dont_write_bytecode = True
sys.path.insert(0, os.path.join(os.environ["SHARED"], "zoo"))
zoo = importlib.import_module("zoo")


def squeezenet() -> feint.Classifier:
    return feint.Classifier(zoo.load_model("imagenet_squeezenet"), geometry=feint.Geometry(3, (227, 227), 256))


def resnet20() -> feint.Classifier:
    return feint.Classifier(zoo.load_model("cifar10_resnet20"))


def resnet20_adv() -> feint.Classifier:
    return feint.Classifier(zoo.load_model("cifar10_resnet20_adv"))
