import logging
import unittest


class Stack(list):
    def peek(self):
        logging.getLogger(__name__).warning("peeking at %d items", len(self))
        return self[-1]


class StackTest(unittest.TestCase):
    def setUp(self):
        self.stack = Stack([1, 2])

    def test_peek(self):
        self.assertEqual(self.stack.peek(), 2)
        self.assertIn(1, self.stack)


unittest.main()
