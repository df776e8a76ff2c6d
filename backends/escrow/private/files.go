package private

import (
	"fmt"
	"regexp"
	"slices"
	"strings"

	"github.com/kmsgateway/kms-gateway/backends/internal/secretfile"
)

// Load returns each key that the files hold, alone or together. tell gets what a plugin has to say to the user.
func Load(files []string, tell func(message string)) ([]Key, error) {
	found := collection{tell: tell}
	for _, file := range files {
		if err := found.read(file); err != nil {
			return nil, err
		}
	}
	combined, err := combineAll(found.shares)
	if err != nil {
		return nil, err
	}
	return append(found.keys, combined...), nil
}

type collection struct {
	keys   []Key
	shares []share
	tell   func(string)
}

func (c *collection) read(file string) error {
	text, err := secretfile.Read(file)
	if err != nil {
		return fmt.Errorf("read the escrow identity: %w", err)
	}
	empty := true
	for i, line := range strings.Split(text, "\n") {
		line = strings.Trim(line, " \t\r\u00a0\ufeff") // Files that are joined keep their byte order marks.
		if line == "" || line[0] == '#' {
			continue
		}
		if err := c.add(line, file); err != nil {
			return fmt.Errorf("line %d of %s: %w", i+1, file, err)
		}
		empty = false
	}
	if empty {
		return fmt.Errorf("%s holds only comments; give the file with the private key or a share", file)
	}
	return nil
}

// add leaves the collection unfit for use if it fails.
func (c *collection) add(line, file string) (err error) {
	var key Key
	switch lower := strings.ToLower(line); {
	case strings.HasPrefix(lower, sharePrefix):
		s, err := parseShare(lower, file)
		c.shares = append(c.shares, s)
		return err
	case strings.HasPrefix(line, pluginPrefix):
		key, err = parsePlugin(line, c.tell)
	default:
		key, err = parseKey(line)
	}
	c.keys = append(c.keys, key)
	return err
}

// Exposing returns the files that have, among any other text, the private half of the key with that name: whole, or
// as enough shares between them.
func Exposing(files []string, name string) (exposing []string) {
	words := regexp.MustCompile(`AGE-SECRET-KEY-[0-9A-Z-]+|(?i:` + sharePrefix + `[0-9a-f:]+)`)
	var found []share
	for _, file := range files {
		text, _ := secretfile.Read(file) // What cannot be read shows no key.
		for _, word := range words.FindAllString(text, -1) {
			if key, err := parseKey(word); err == nil && key.Info().Key == name {
				exposing = append(exposing, file)
			} else if s, err := parseShare(strings.ToLower(word), file); err == nil && s.key == name {
				found = append(found, s)
			}
		}
	}
	if sets, _ := byKey(found); len(sets) > 0 && sets[0].enough() {
		exposing = append(exposing, shares(found).files()...)
	}
	slices.Sort(exposing)
	return slices.Compact(exposing)
}
