"""A layout is written as the folders that hold an image each, with `a,b` for several names at one level."""

import itertools

import pytest
from PIL import Image

from continual_jax.data import load_dataset


def load(root, layout):
    for i, pattern in enumerate(layout.split()):
        for parts in itertools.product(*(level.split(",") for level in pattern.split("/"))):
            root.joinpath(*parts).mkdir(parents=True, exist_ok=True)
            Image.new("L", (2, 2)).save(root.joinpath(*parts, f"{i}.png"))
    return load_dataset(str(root))


@pytest.mark.parametrize(
    ("layout", "labels"),
    [
        ("two", "two"),
        ("two two/more", "two two"),
        ("two two/x,y", "two two two"),
        ("two/images", "two"),
        ("bullet_train", "bullet_train"),
        ("a,b/x,y", "a a b b"),
        ("0,1/0,1", "0 0 1 1"),
        ("images/a,b", "a b"),
        ("data/images/a", "a"),
        ("flower_photos/a,b", "a b"),
        ("CUB/JPEGImages/a,b/x,y", "a a b b"),
        ("car,train", "car train"),
        ("car,test,train", "car test train"),
        ("car,test,train/images", "car test train"),
        ("car train train/more", "car train train"),
        ("images/car,train", "car train"),
        ("test_tube,train_station", "test_tube train_station"),
        ("bullet_train,car/x,y", "bullet_train bullet_train car car"),
    ],
)
def test_class_folders(tmp_path, layout, labels):
    data = load(tmp_path, layout)
    assert (data.y_train.tolist(), data.held_out) == (labels.split(), True)


@pytest.mark.parametrize(
    ("layout", "train", "test"),
    [
        ("train/a,b", "a b", ""),
        ("Train,Test/a,b", "a b", "a b"),
        ("training_set,test_set/a,b", "a b", "a b"),
        ("TrainImages,testimages/a,b", "a b", "a b"),
        ("train2017,val2017/a,b", "a b", "a b"),
        ("xray_train,test/a,b", "a b", "a b"),
        ("seg_train/seg_train/a,b seg_test/seg_test/a,b seg_pred/seg_pred", "a b", "a b"),
        ("Final_Training/Images/a,b Final_Test/Images", "a b", ""),
        ("train/train/a,b", "a b", ""),
        ("train/train/a,b test/a,b", "a b", "a b"),
        ("archive/pets/train,valid/images/a,b", "a b", "a b"),
        ("train,test/two", "two", "two"),
        ("train,test/car,test,train", "car test train", "car test train"),
        ("train/car,train", "car train", ""),
        ("train,test/a,b figures", "a b", "a b"),
        ("train/a,b test", "a b", ""),
        ("train/a,b test/test", "a b", ""),
        ("train/a,b test/whatever", "a b", ""),
        ("train/a,b test/images val/a,b", "a b", "a b"),
        ("train/a,b test/part1,part2 val/a,b", "a b", "a b"),
        ("train/a,unknown test/unknown", "a unknown", ""),
        ("train/0,1 test/0", "0 1", ""),
        ("train/a,b test/a", "a b", "a"),
        ("train/a,b test/a val/a,b", "a b", "a b"),
        ("train/a,b test/a,b,unknown", "a b", "a b"),
        ("train/a,b test/a,b,c", "a b", "a b c"),
    ],
)
def test_splits(tmp_path, layout, train, test):
    data = load(tmp_path, layout)
    assert (data.y_train.tolist(), data.y_test.tolist(), data.held_out) == (
        train.split(),
        test.split(),
        False,
    )


@pytest.mark.parametrize(
    ("layout", "cause"),
    [
        (". a", "has no class"),
        ("images", "has no class"),
        ("train", "has no class"),
        ("train,test", "has no class"),
        ("cars_train,cars_test", "has no class"),
        ("flowers/a,b", "could be one class, or hold the classes"),
        ("flowers flowers/a,b flowers/a,b", "could be one class, or hold the classes"),
        ("train/steam,diesel car", "could be a split, or a class beside car"),
        ("car,test,train/day,night", "could be a split, or a class beside car"),
        ("train,training/a,b", "both look like the training split"),
        ("images,masks/a,b", "among classes"),
        ("learn,test/a,b", "among classes"),
        ("a,b test/unknown", "among classes"),
        ("a,b flowers/a,b", "among classes"),
        ("train/a,b test/c,d", "not the training classes"),
    ],
)
def test_an_unclear_layout_is_refused(tmp_path, layout, cause):
    with pytest.raises(ValueError, match=cause):
        load(tmp_path, layout)
