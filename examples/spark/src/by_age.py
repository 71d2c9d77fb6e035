"""Writes how many patients each decade of age has, and how far their disease progressed on average."""

import argparse
import socket

from pyspark.sql import SparkSession, functions

parser = argparse.ArgumentParser()
parser.add_argument("--patients", required=True)
parser.add_argument("--summary", required=True)
arguments = parser.parse_args()

spark = SparkSession.builder.appName("diabetes by age").getOrCreate()
# So small a file would be one partition, and keep one executor busy.
patients = spark.read.csv(arguments.patients, header=True, inferSchema=True).repartition(4)
summary = (
    patients.groupBy((functions.floor(patients.age / 10) * 10).alias("decade"))
    .agg(functions.count("*").alias("patients"), functions.round(functions.avg("progression"), 1).alias("progression"))
    .orderBy("decade")
    .cache()
)
summary.show()
summary.coalesce(1).write.csv(arguments.summary, header=True)

machines = spark.sparkContext.parallelize(range(8), 8).map(lambda _: socket.gethostname()).collect()
print("Executors ran on:", *sorted(set(machines)))
