# Replies for --scripted. They fit the subject Python only. The first draft has a topic off the list.
planner:
  - when: The GIL
    say: Cover every topic, with one coding exercise on generators.
specialist:
  - when: The GIL
    say: |
      # Python interview

      ### Question 1

      - Topic: Python data structures
      - Difficulty: easy
      - Type: concept

      When is a set a better choice than a list?

      **Answer:** For membership tests, which take constant time on average, and for removing duplicates.

      ### Question 2

      - Topic: Type hints
      - Difficulty: easy
      - Type: concept

      Does Python enforce type hints at run time?

      **Answer:** No. Checkers read them, and so do libraries that choose to.

      ### Question 3

      - Topic: pytest
      - Difficulty: easy
      - Type: concept

      What does a fixture that yields do?

      **Answer:** It sets up before the yield, hands the value to the test, and cleans up afterwards.

      ### Question 4

      - Topic: Generators
      - Difficulty: medium
      - Type: coding

      Write a generator of the running totals of an iterable.

      **Answer:**

      ```python
      def totals(numbers):
          total = 0
          for number in numbers:
              total += number
              yield total
      ```

      ### Question 5

      - Topic: Metaclasses
      - Difficulty: medium
      - Type: concept

      Why use functools.wraps?

      **Answer:** It copies the name and docstring to the wrapper, and lets tools find the real signature.

      ### Question 6

      - Topic: Context managers
      - Difficulty: medium
      - Type: concept

      How does a context manager suppress an exception?

      **Answer:** Its `__exit__` method returns a true value.

      ### Question 7

      - Topic: asyncio
      - Difficulty: hard
      - Type: concept

      What happens when one task of a TaskGroup fails?

      **Answer:** The others are cancelled and awaited, and the failures are raised as an ExceptionGroup.

      ### Question 8

      - Topic: The GIL
      - Difficulty: hard
      - Type: concept

      Why can threads still race under the GIL?

      **Answer:** A read, a change and a write are separate steps, and another thread may run between them.

      ### Question 9

      - Topic: Python data structures
      - Difficulty: hard
      - Type: concept

      Why must a dictionary key's hash never change?

      **Answer:** The entry was placed by its old hash, so a look-up would search in the wrong place.
evaluator:
  - say: PASS
fixer:
  - when: The GIL
    say: |
      # Python interview

      ### Question 1

      - Topic: Python data structures
      - Difficulty: easy
      - Type: concept

      When is a set a better choice than a list?

      **Answer:** For membership tests, which take constant time on average, and for removing duplicates.

      ### Question 2

      - Topic: Type hints
      - Difficulty: easy
      - Type: concept

      Does Python enforce type hints at run time?

      **Answer:** No. Checkers read them, and so do libraries that choose to.

      ### Question 3

      - Topic: pytest
      - Difficulty: easy
      - Type: concept

      What does a fixture that yields do?

      **Answer:** It sets up before the yield, hands the value to the test, and cleans up afterwards.

      ### Question 4

      - Topic: Generators
      - Difficulty: medium
      - Type: coding

      Write a generator of the running totals of an iterable.

      **Answer:**

      ```python
      def totals(numbers):
          total = 0
          for number in numbers:
              total += number
              yield total
      ```

      ### Question 5

      - Topic: Decorators
      - Difficulty: medium
      - Type: concept

      Why use functools.wraps?

      **Answer:** It copies the name and docstring to the wrapper, and lets tools find the real signature.

      ### Question 6

      - Topic: Context managers
      - Difficulty: medium
      - Type: concept

      How does a context manager suppress an exception?

      **Answer:** Its `__exit__` method returns a true value.

      ### Question 7

      - Topic: asyncio
      - Difficulty: hard
      - Type: concept

      What happens when one task of a TaskGroup fails?

      **Answer:** The others are cancelled and awaited, and the failures are raised as an ExceptionGroup.

      ### Question 8

      - Topic: The GIL
      - Difficulty: hard
      - Type: concept

      Why can threads still race under the GIL?

      **Answer:** A read, a change and a write are separate steps, and another thread may run between them.

      ### Question 9

      - Topic: Python data structures
      - Difficulty: hard
      - Type: concept

      Why must a dictionary key's hash never change?

      **Answer:** The entry was placed by its old hash, so a look-up would search in the wrong place.
