# Conda files that stand in for Azure's curated environments.
#
# A recipe has the version of the library that its name gives, even where Azure has since put a newer one under that
# name. Packages come from pip alone, so a node without micromamba can make a virtual environment of them, and none
# needs a compiler.
#
# MLflow stays below 3, whose way of logging models the scripts written for these environments predate. Python 3.7
# gets MLflow 1.30. Older packages import pkg_resources, which later releases of setuptools drop. The newest
# PyArrow does not import under NumPy 1.

minimal:
  dependencies:
    - python=3.11
    - pip:
        - numpy
        - joblib
        - mlflow-skinny<3

sklearn-0.24: &sklearn-0-24
  dependencies:
    - python=3.7
    - pip:
        - scikit-learn==0.24.*
        - numpy==1.19.*
        - scipy==1.5.*
        - pandas==1.1.*
        - matplotlib
        - psutil
        - tqdm
        - mlflow-skinny<3
        - setuptools<81

sklearn-0.24.1: *sklearn-0-24

sklearn-1.0:
  dependencies:
    - python=3.8
    - pip:
        - scikit-learn==1.0.*
        - numpy==1.22.*
        - scipy==1.10.*
        - pandas==1.3.*
        - matplotlib
        - psutil
        - tqdm
        - mlflow-skinny<3
        - setuptools<81

sklearn-1.1:
  dependencies:
    - python=3.8
    - pip:
        - scikit-learn==1.1.*
        - numpy==1.22.*
        - scipy==1.10.*
        - pandas==1.3.*
        - matplotlib
        - psutil
        - tqdm
        - mlflow-skinny<3
        - setuptools<81

# Azure's had pandas 1.5 for its first two years, and scripts such as its own taxi example need DataFrame.append.
sklearn-1.5:
  dependencies:
    - python=3.11
    - pip:
        - scikit-learn==1.5.*
        - numpy==1.26.*
        - scipy==1.10.*
        - pandas==1.5.*
        - pyarrow<21
        - matplotlib
        - psutil
        - tqdm
        - mlflow-skinny<3
        - setuptools<81

lightgbm-3.2:
  dependencies:
    - python=3.7
    - pip:
        - lightgbm==3.2.*
        - xgboost==1.4.*
        - scikit-learn==0.24.*
        - numpy==1.19.*
        - scipy==1.5.*
        - pandas==1.1.*
        - matplotlib
        - psutil
        - tqdm
        - mlflow-skinny<3
        - setuptools<81

lightgbm-3.3:
  dependencies:
    - python=3.10
    - pip:
        - lightgbm==3.3.*
        - xgboost==1.7.*
        - scikit-learn==1.5.*
        - numpy==1.26.*
        - scipy==1.10.*
        - pandas==1.5.*
        - pyarrow<21
        - matplotlib
        - psutil
        - tqdm
        - mlflow-skinny<3
        - setuptools<81

# Up to 1.12, PyPI's wheels are built for CUDA 10.2, which knows no GPU newer than the T4. Up to 1.10,
# torch.utils.tensorboard needs the distutils.version that setuptools 59.6 stopped importing, and up to 2.0 it needs
# Pillow 9 to log images.
pytorch-1.7:
  dependencies:
    - python=3.7
    - pip:
        - torch==1.7.*
        - torchvision==0.8.*
        - torchaudio==0.7.*
        - numpy<2
        - scipy
        - tensorboard
        - pillow<10
        - setuptools<59.6
        - pandas<3
        - matplotlib
        - psutil
        - tqdm
        - mlflow-skinny<3

pytorch-1.8:
  dependencies:
    - python=3.7
    - pip:
        - torch==1.8.*
        - torchvision==0.9.*
        - torchaudio==0.8.*
        - numpy<2
        - scipy
        - tensorboard
        - pillow<10
        - setuptools<59.6
        - pandas<3
        - matplotlib
        - psutil
        - tqdm
        - mlflow-skinny<3

pytorch-1.9:
  dependencies:
    - python=3.7
    - pip:
        - torch==1.9.*
        - torchvision==0.10.*
        - torchaudio==0.9.*
        - numpy<2
        - scipy
        - tensorboard
        - pillow<10
        - setuptools<59.6
        - pandas<3
        - matplotlib
        - psutil
        - tqdm
        - mlflow-skinny<3

pytorch-1.10:
  dependencies:
    - python=3.8
    - pip:
        - torch==1.10.*
        - torchvision==0.11.*
        - torchaudio==0.10.*
        - numpy<2
        - scipy
        - tensorboard
        - pillow<10
        - protobuf<5
        - setuptools<59.6
        - pandas<3
        - matplotlib
        - psutil
        - tqdm
        - mlflow-skinny<3

pytorch-1.11:
  dependencies:
    - python=3.8
    - pip:
        - torch==1.11.*
        - torchvision==0.12.*
        - torchaudio==0.11.*
        - numpy<2
        - scipy
        - tensorboard
        - pillow<10
        - protobuf<5
        - pandas<3
        - matplotlib
        - psutil
        - tqdm
        - mlflow-skinny<3
        - setuptools<81

pytorch-1.12:
  dependencies:
    - python=3.8
    - pip:
        - torch==1.12.*
        - torchvision==0.13.*
        - torchaudio==0.12.*
        - numpy<2
        - scipy
        - tensorboard
        - pillow<10
        - protobuf<5
        - pandas<3
        - matplotlib
        - psutil
        - tqdm
        - mlflow-skinny<3
        - setuptools<81

pytorch-1.12-py39:
  dependencies:
    - python=3.9
    - pip:
        - torch==1.12.*
        - torchvision==0.13.*
        - torchaudio==0.12.*
        - numpy<2
        - scipy
        - tensorboard
        - pillow<10
        - protobuf<5
        - pandas<3
        - matplotlib
        - psutil
        - tqdm
        - mlflow-skinny<3
        - setuptools<81

pytorch-1.13:
  dependencies:
    - python=3.8
    - pip:
        - torch==1.13.*
        - torchvision==0.14.*
        - torchaudio==0.13.*
        - numpy<2
        - scipy
        - tensorboard
        - pillow<10
        - protobuf<5
        - pandas<3
        - matplotlib
        - psutil
        - tqdm
        - mlflow-skinny<3
        - setuptools<81

pytorch-2.0:
  dependencies:
    - python=3.8
    - pip:
        - torch==2.0.*
        - torchvision==0.15.*
        - torchaudio==2.0.*
        - numpy<2
        - scipy
        - tensorboard
        - pillow<10
        - protobuf<5
        - pandas<3
        - matplotlib
        - psutil
        - tqdm
        - mlflow-skinny<3
        - setuptools<81

pytorch-2.1:
  dependencies:
    - python=3.8
    - pip:
        - torch==2.1.*
        - torchvision==0.16.*
        - torchaudio==2.1.*
        - numpy<2
        - scipy
        - tensorboard
        - protobuf<5
        - pandas<3
        - matplotlib
        - psutil
        - tqdm
        - mlflow-skinny<3
        - setuptools<81

pytorch-2.2:
  dependencies:
    - python=3.10
    - pip:
        - torch==2.2.*
        - torchvision==0.17.*
        - torchaudio==2.2.*
        - numpy<2
        - scipy
        - tensorboard
        - pandas<3
        - matplotlib
        - psutil
        - tqdm
        - mlflow-skinny<3
        - setuptools<81

pytorch-2.8:
  dependencies:
    - python=3.10
    - pip:
        - torch==2.8.*
        - torchvision==0.23.*
        - torchaudio==2.8.*
        - scipy
        - tensorboard
        - pandas<3
        - matplotlib
        - psutil
        - tqdm
        - mlflow-skinny<3
        - setuptools<81

# Up to 2.12, the wheels bring no CUDA libraries and so run on the CPU. Their generated code, and that of
# tensorflow-datasets, needs protobuf 3.
tensorflow-2.4:
  dependencies:
    - python=3.7
    - pip:
        - tensorflow==2.4.*
        - tensorflow-datasets==4.3.*
        - numpy==1.19.*
        - protobuf<3.20
        - scipy
        - pandas<3
        - matplotlib
        - psutil
        - tqdm
        - mlflow-skinny<3
        - setuptools<81

tensorflow-2.5:
  dependencies:
    - python=3.8
    - pip:
        - tensorflow==2.5.*
        - tensorflow-datasets==4.3.*
        - numpy==1.19.*
        - protobuf<3.20
        - scipy
        - pandas<3
        - matplotlib
        - psutil
        - tqdm
        - mlflow-skinny<3
        - setuptools<81

tensorflow-2.6:
  dependencies:
    - python=3.8
    - pip:
        - tensorflow==2.6.*
        - tensorflow-datasets==4.4.*
        - numpy==1.19.*
        - keras==2.6.*
        - tensorboard==2.6.*
        - protobuf<3.20
        - scipy
        - pandas<3
        - matplotlib
        - psutil
        - tqdm
        - mlflow-skinny<3
        - setuptools<81

tensorflow-2.7:
  dependencies:
    - python=3.8
    - pip:
        - tensorflow==2.7.*
        - tensorflow-datasets==4.5.*
        - numpy==1.21.*
        - protobuf<3.20
        - scipy
        - pandas<3
        - matplotlib
        - psutil
        - tqdm
        - mlflow-skinny<3
        - setuptools<81

tensorflow-2.8:
  dependencies:
    - python=3.8
    - pip:
        - tensorflow==2.8.*
        - tensorflow-datasets==4.5.*
        - numpy==1.22.*
        - protobuf<3.20
        - scipy
        - pandas<3
        - matplotlib
        - psutil
        - tqdm
        - mlflow-skinny<3
        - setuptools<81

tensorflow-2.9:
  dependencies:
    - python=3.8
    - pip:
        - tensorflow==2.9.*
        - tensorflow-datasets==4.5.*
        - numpy==1.22.*
        - protobuf<3.20
        - scipy
        - pandas<3
        - matplotlib
        - psutil
        - tqdm
        - mlflow-skinny<3
        - setuptools<81

tensorflow-2.11:
  dependencies:
    - python=3.8
    - pip:
        - tensorflow==2.11.*
        - tensorflow-datasets==4.5.*
        - numpy==1.22.*
        - protobuf<3.20
        - scipy
        - pandas<3
        - matplotlib
        - psutil
        - tqdm
        - mlflow-skinny<3
        - setuptools<81

tensorflow-2.12:
  dependencies:
    - python=3.8
    - pip:
        - tensorflow==2.12.*
        - tensorflow-datasets==4.5.*
        - numpy==1.22.*
        - protobuf<3.21
        - scipy
        - pandas<3
        - matplotlib
        - psutil
        - tqdm
        - mlflow-skinny<3
        - setuptools<81

# As on Azure, tf.keras is Keras 2. tensorflow-datasets imports importlib-resources without requiring it. Later releases
# of tensorflow-metadata need a newer protobuf than TensorFlow allows.
tensorflow-2.16:
  dependencies:
    - python=3.11
    - pip:
        - tensorflow[and-cuda]==2.16.*
        - tf-keras==2.16.*
        - tensorflow-datasets==4.9.6
        - importlib-resources
        - tensorflow-metadata<1.16
        - pyarrow<21
        - numpy<2
        - scipy
        - pandas<3
        - matplotlib
        - psutil
        - tqdm
        - mlflow-skinny<3
        - setuptools<81
  variables:
    TF_USE_LEGACY_KERAS: "1"

# What Runyard's own AutoML programs run in. FLAML's search is called below its `AutoML` class, so its minor version is
# fixed.
automl:
  dependencies:
    - python=3.11
    - pip:
        - flaml==2.8.*
        - lightgbm==4.7.*
        - xgboost-cpu==3.2.*
        - scikit-learn==1.9.*
        - statsmodels==0.15.*
        - numpy==2.4.*
        - scipy==1.17.*
        - pandas==2.3.*
        - pyarrow<28
        - holidays<1
        - pyyaml<7
        - mlflow-skinny<3

# What Spark jobs run in, by `runtime_version`. Java comes from conda, and so does `ps`, which Spark's scripts call. The
# pandas API of Spark 3.4 needs pandas 1, and before 4.0 it needs NumPy 1 and distutils.
spark-3.4:
  dependencies:
    - python=3.10
    - openjdk=17
    - procps-ng
    - pip:
        - pyspark==3.4.*
        - numpy<2
        - pandas<2
        - pyarrow<21
        - mlflow-skinny<3
        - setuptools<81

spark-3.5:
  dependencies:
    - python=3.11
    - openjdk=17
    - procps-ng
    - pip:
        - pyspark==3.5.*
        - numpy<2
        - pandas<2.2
        - pyarrow<21
        - mlflow-skinny<3
        - setuptools<81

spark-4.0:
  dependencies:
    - python=3.12
    - openjdk=17
    - procps-ng
    - pip:
        - pyspark[connect]==4.0.*
        - pandas<3
        - mlflow-skinny<4

# What a compute instance has unless it names another environment.
notebook:
  dependencies:
    - git
    - python=3.12
    - pip
    - pip:
        - jupyterlab==4.*
        - matplotlib<4
        - mlflow-skinny<4
        - pandas<4
        - scikit-learn<2
