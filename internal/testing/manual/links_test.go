package manual_test

import (
	"fmt"
	"net/url"
	"path"
	"regexp"
	"strings"
	"testing"
)

const index = "README.md"

// target is where a link leads. Its file is empty if that is another site.
type target struct{ file, anchor string }

func resolve(link snippet) (target, error) {
	u, err := url.Parse(link.text)
	switch {
	case err != nil:
		return target{}, err
	case u.Scheme != "" || u.Host != "":
		return target{}, nil
	case path.IsAbs(u.Path):
		return target{}, fmt.Errorf("the link to %s must be relative", u.Path)
	case u.Path == "":
		return target{link.file, u.Fragment}, nil
	default:
		return target{path.Join(path.Dir(link.file), u.Path), u.Fragment}, nil
	}
}

func (tr tree) reaches(to target) error {
	p, isPage := tr.pages[to.file]
	switch {
	case tr.names[to.file] == nil:
		return fmt.Errorf("there is no file %s", to.file)
	case isPage && to.anchor != "" && !p.anchors[to.anchor]:
		return fmt.Errorf("%s has no heading #%s", to.file, to.anchor)
	default:
		return nil
	}
}

func brokenLinks(_ *testing.T, tr tree) (problems []string) {
	for _, p := range tr.pages {
		for _, link := range p.links {
			to, err := resolve(link)
			if to.file != "" {
				err = tr.reaches(to)
			}
			if err != nil {
				problems = append(problems, link.problem(err.Error()))
			}
		}
	}
	return problems
}

func unlistedPages(_ *testing.T, tr tree) (problems []string) {
	listed := map[string]bool{index: true}
	for _, link := range tr.pages[index].links {
		if to, err := resolve(link); err == nil {
			listed[to.file] = true
		}
	}
	for name := range tr.pages {
		if strings.HasPrefix(name, "docs/") && !listed[name] {
			problems = append(problems, index+" does not list "+name)
		}
	}
	return problems
}

// brokenCitations checks the pages that comments, messages and alerts name.
func brokenCitations(t *testing.T, tr tree) (problems []string) {
	citation := regexp.MustCompile(`\b(docs/[\w/.-]+\.md)(?:#([\w-]+))?`)
	for name, entry := range tr.names {
		if path.Ext(name) == ".md" || !entry.Type().IsRegular() {
			continue
		}
		for i, line := range strings.Split(string(tr.read(t, name)), "\n") {
			if !strings.Contains(line, "docs/") {
				continue
			}
			for _, match := range citation.FindAllStringSubmatch(line, -1) {
				if err := tr.reaches(target{match[1], match[2]}); err != nil {
					problems = append(problems, place{name, i + 1}.problem(err.Error()))
				}
			}
		}
	}
	return problems
}
