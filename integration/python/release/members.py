"""A member of an elastic job, which counts the members of 20 steps."""

import platform

import numpy

import allrail

total = numpy.zeros(1)
with allrail.join() as job:
    for step in job.steps(20, state={"total": total}):
        with step:
            count = numpy.ones(1)
            step.all_reduce(count)
        if step.committed:
            total += count
print(platform.machine(), total[0])
