"""Simulated servers that limit a rate, on the running loop's clock."""

import asyncio
import collections
import math
import random


class Refused(Exception):
    """An error as aiohttp raises it."""

    def __init__(self, retry_after=None, status=429):
        super().__init__(status)
        self.status = status
        self.headers = {} if retry_after is None else {"Retry-After": str(retry_after)}


class TokenBucket:
    def __init__(self, rate, burst):
        self.rate, self.burst, self.tokens, self.time = rate, burst, burst, None

    def wait(self, now, units=1):
        """The seconds until it has the units. If there are none, it takes them."""
        if self.time is not None:
            self.tokens = min(self.burst, self.tokens + (now - self.time) * self.rate)
        self.time = now
        if self.tokens < units - 1e-6:
            return (units - self.tokens) / self.rate
        self.tokens -= units
        return 0


class FixedWindow:
    def __init__(self, rate, seconds):
        self.rate, self.seconds, self.counts = rate, seconds, collections.Counter()

    def wait(self, now):
        window = now // self.seconds
        if self.counts[window] >= self.rate * self.seconds:
            return (window + 1) * self.seconds - now
        self.counts[window] += 1
        return 0


class SlidingWindow:
    def __init__(self, rate, seconds):
        self.rate, self.seconds, self.times = rate, seconds, collections.deque()

    def wait(self, now):
        while self.times and self.times[0] <= now - self.seconds + 1e-6:
            self.times.popleft()
        if len(self.times) >= self.rate * self.seconds:
            return self.times[0] + self.seconds - now
        self.times.append(now)
        return 0


RETRY_AFTER = {"none": lambda seconds: None, "exact": lambda seconds: seconds, "whole": math.ceil}


class Server:
    """It refuses a call that its `quota` has no room for, and answers the others after about `latency` seconds."""

    def __init__(self, quota, retry_after="whole", latency=0.05):
        self.quota, self.retry_after, self.latency = quota, RETRY_AFTER[retry_after], latency
        self.accepted = self.refused = 0
        self.random = random.Random(0)

    async def call(self, element):
        await asyncio.sleep(self.random.uniform(0.001, 0.002))
        if seconds := self.quota.wait(asyncio.get_running_loop().time()):
            self.refused += 1
            await asyncio.sleep(0.001)
            raise Refused(self.retry_after(seconds))
        self.accepted += 1
        await asyncio.sleep(self.latency * self.random.uniform(0.5, 1.5))
        return element
