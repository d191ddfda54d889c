import unittest


def is_balanced(text: str) -> bool:
    stack = []
    for letter in text:
        if letter in "([{":
            stack.append(")]}"["([{".index(letter)])
        elif letter in ")]}" and (not stack or stack.pop() != letter):
            return False
    return not stack


class BalancedTest(unittest.TestCase):
    def test_balanced(self):
        self.assertTrue(is_balanced("{[()]}"))

    def test_unbalanced(self):
        self.assertFalse(is_balanced("(]"))

    def test_wrong_type(self):
        with self.assertRaises(TypeError):
            is_balanced(None)


result = unittest.main(argv=["test"], exit=False).result
print(result.testsRun, result.wasSuccessful())
